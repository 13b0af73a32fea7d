"""One real training step of rank 0, on fake tensors and a fake process group."""

import gc
import re
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swinmesh.configs.schema import Config
from swinmesh.data.targets.base import Classes, NoLabels
from swinmesh.data.targets.tags import Tags
from swinmesh.engine import curriculum
from swinmesh.engine.precision import Precision
from swinmesh.engine.step import TrainStep
from swinmesh.engine.tasks.base import Draw, Task, problem_of
from swinmesh.engine.tasks.simmim import SimMIM
from swinmesh.parallel import rules
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.sbp import local, signature
from swinmesh.run import build, initial, tasks
from swinmesh.runtime.world import World
from swinmesh.swin.settings import Resolution

CLASSES = {"cifar10": 10, "cifar100": 100, "digits": 10}
_KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
}


@dataclass
class Plan:
    """What one rank holds and sends in a step."""

    layout: Layout
    precision: str
    classes: int
    passes: int
    parameters: list[tuple[str, ...]] = field(default_factory=list)
    activations: list[tuple[str, ...]] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    traffic: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Bytes by axis and kind of collective, as `calls` counts them."""


def classes_of(config: Config) -> int:
    known = CLASSES | {"synthetic": config.data.synthetic_classes}
    count, kind = known.get(config.data.kind, 1000), tasks.without_teacher(config).target_kind
    if isinstance(kind, NoLabels):
        return 0
    if not isinstance(kind, Classes):
        columns = len(config.data.label_columns)
        count = count if isinstance(kind, Tags) and columns < 2 else columns or 1
    return config.plan.classes or count


def worst_phase(config: Config) -> Resolution:
    return curriculum.largest(build.phases(config), config.resolution)


def unwritten_model(config: Config) -> nn.Module:
    """A model with uninitialised CPU weights.

    DDP needs real tensors, and pages that are never written use no memory.
    """
    classes, task = [""] * classes_of(config), tasks.without_teacher(config)
    tasks.check_model(config, task)
    with torch.device("meta"):
        module = initial.initial_model(config, classes, with_weights=False, task=task)
    return module.to_empty(device="cpu")


def make_plan(config: Config) -> Plan:
    ranks = config.world_size or config.nproc
    layout, classes = build.check(config, ranks), classes_of(config)
    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = Precision.choose(config.train.precision, here).name
    # Rate 0 is drop path's worst case: no sample is left out.
    model = config.model.model_copy(update={"drop_path": 0.0, "weights": None})
    train = config.train.model_copy(update={"precision": precision, "compile": False})
    config = config.model_copy(update={"model": model, "train": train})

    module = unwritten_model(config)
    with pretend_ranks(ranks):
        step = build.train_step(config, module, layout, World(size=ranks), _stand_in(config))
        step.watch = None
        if (worst := worst_phase(config)) != config.resolution:
            step.model.swin.reduced = worst
        # Rank 0 has the largest band. Here it has the most images too.
        *cuts, last = (tuple(sorted(counts, reverse=True)) for counts in step.cuts)
        plan = Plan(step.model.layout, precision, classes, passes=len(step.cuts))
        # Identical micro-batches are traced once, except for the last.
        repeats = Counter(cuts)
        step.cuts = [*repeats, last]
        if isinstance(ddp := step.model.wrapped, DistributedDataParallel):
            ddp.register_comm_hook(ddp.process_group, _reduce_bucket)
        with FakeTensorMode(allow_non_fake_inputs=True):
            _trace(step, plan, [*repeats.values(), 1])
    if config.ema.enabled:
        plan.memory["EMA"] = plan.memory["weights"]
    return plan


class _OwnHead(Task):
    """Any outputs will do for it."""

    def build_head(self, features: int, classes: int) -> nn.Module:
        return nn.Identity()

    def loss(self, outputs: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        return outputs.sum(1)


def _stand_in(config: Config) -> Task:
    """A task whose loss needs neither the data's statistics nor values in its tensors."""
    task = tasks.without_teacher(config)
    if isinstance(task, SimMIM):
        task = SimMIM(task.mask_ratio, task.mask_size, task.norm_window)
        tasks.set_up_for(task, config, (), {}, torch.device("cpu"))
        return task
    return tasks.BUILT_IN.get(problem_of(task), _OwnHead)()


def _reduce_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own all-reduce, with the result that a fake collective does not hand back."""
    dist.all_reduce(bucket.buffer(), group=group)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _nbytes(tensors: Iterable[Any]) -> int:
    shards = [local(tensor) for tensor in tensors if isinstance(tensor, Tensor)]
    return sum(shard.numel() * shard.element_size() for shard in shards)


def _trace(step: TrainStep, plan: Plan, repeats: list[int]) -> None:
    model, layout, module = step.model, plan.layout, step.model.swin
    trace = Trace()
    starts: list[int] = []  # how many collectives came before each pass
    held: list[int] = []  # the bytes alive at the end of each forward

    def note(name: str, mode: str, x: Tensor) -> None:
        if len(starts) == 1:
            plan.activations.append((name, mode, str(rules.ACTIVATIONS[mode]), str(list(x.shape))))

    def note_input(name: str, mode: str, _: object, args: tuple[Tensor, ...]) -> None:
        note(name, mode, args[0])

    outer = model.module
    outer.register_forward_pre_hook(lambda *_: starts.append(len(trace.collectives)), prepend=True)
    outer.register_forward_pre_hook(partial(note_input, "images", "batch"))
    for index, (stage, mode) in enumerate(zip(module.stages, layout.stages, strict=False)):
        stage.register_forward_pre_hook(partial(note_input, f"stages.{index}", mode))
    outer.register_forward_hook(lambda _, __, logits: note("logits", "batch", logits))
    outer.register_forward_hook(lambda *_: held.append(trace.live_bytes()))

    count, dtype = sum(counts[0] for counts in step.cuts), step.precision.dtype
    images = torch.zeros(count, *module.resolution.shape, dtype=dtype)
    targets = torch.zeros(count, plan.classes, dtype=dtype)
    targets = step.task.draw_targets(targets, images, Draw(range(count)))
    with trace:
        step.backward(0, images, targets)
        step.clip()
        step.optimizer.step()

    axes = {dist.GroupMember.WORLD.group_name: "dp x tp"}  # type: ignore[union-attr]
    if layout.dp * layout.tp > 1:
        axes |= {model.mesh.get_group(axis).group_name: axis for axis in ("dp", "tp")}
    for index, (group, kind, nbytes) in enumerate(trace.collectives):
        times = repeats[bisect_right(starts, index) - 1]
        axis = "dp" if layout.tp == 1 else "tp" if layout.dp == 1 else axes[group]
        plan.calls[axis, kind] += times
        plan.traffic[axis, kind] += times * nbytes

    parameters = model.parameters
    plan.memory = {
        "weights": _nbytes(parameters.values()),
        "gradients": _nbytes(parameter.grad for parameter in parameters.values()),
        "optimizer": _nbytes(v for state in step.optimizer.state.values() for v in state.values()),
        "activations": held[0],
    }
    groups = {re.sub(r"blocks\.\d+", "blocks.*", name): name for name in parameters}
    for group, name in groups.items():
        weight = parameters[name]
        sbp = (
            signature(weight)
            if isinstance(weight, DTensor)
            else rules.weight_signature(model.name_in_swin(name), layout)
        )
        shapes = (str(list(tensor.shape)) for tensor in (weight, local(weight)))
        plan.parameters.append((group, str(sbp), *shapes))


class Collective(NamedTuple):
    group: str
    """The process group's name."""
    kind: str
    nbytes: int
    """The size of the whole reduced or gathered tensor; for an all-to-all, what this rank sends."""


@contextmanager
def pretend_ranks(size: int) -> Iterator[None]:
    """Run as rank 0 of a fake process group of `size` ranks, whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Trace(TorchDispatchMode):
    """Records the collectives that run inside it, and the storage that operators allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives: list[Collective] = []
        self._allocated: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def live_bytes(self) -> int:
        """What was allocated inside the trace and is still held."""
        # Fake operators leave reference cycles, which would keep dead tensors in the count.
        gc.collect()
        return sum(storage.nbytes() for storage in self._allocated)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            # Let DTensor handle it. Its operators on local tensors then come through this mode.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap")):
            bare = func.__name__.replace("_", "")
            kind = next((kind for key, kind in _KINDS.items() if key in bare), func.__name__)
            # An all-to-all's last tensor is the one that it sends.
            counted = inputs[-1:] if kind == "all-to-all" else inputs + outputs
            nbytes = max(tensor.numel() * tensor.element_size() for tensor in counted)
            self.collectives.append(Collective(_group_name(args), kind, nbytes))
        if func.is_view:
            # A fake view of a real weight has a storage of its own, but takes no memory.
            return result
        given = {tensor.untyped_storage() for tensor in inputs}
        # A wrapper, such as the result of a collective in flight, has no storage of its own.
        storages = [t.untyped_storage() for t in outputs if not hasattr(t, "__tensor_flatten__")]
        self._allocated.update(storage for storage in storages if storage not in given)
        return result


def _group_name(args: tuple[Any, ...]) -> str:
    """Functional collectives take the group or its name last; c10d's take a boxed group."""
    for arg in args:
        if isinstance(arg, torch.ScriptObject):
            return dist.ProcessGroup.unbox(arg).group_name
    return getattr(args[-1], "group_name", args[-1])
