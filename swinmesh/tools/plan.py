"""`swinmesh plan`: one real training step of rank 0, on fake tensors and a fake process group."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from rich.table import Table
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from swinmesh import terminal
from swinmesh.configs.schema import Config
from swinmesh.engine.precision import Precision
from swinmesh.engine.step import TrainStep
from swinmesh.parallel import rules
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.sbp import local, signature
from swinmesh.parallel.trace import Trace, pretend_ranks
from swinmesh.parallel.world import World
from swinmesh.tools.wiring import build, initial

CLASSES = {"cifar10": 10, "cifar100": 100, "digits": 10}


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


def make_plan(config: Config) -> Plan:
    ranks = config.world_size or config.nproc
    layout = build.check(config, ranks)
    kind = config.data.kind
    classes = config.plan.classes or CLASSES.get(kind, 1000)
    if kind == "synthetic":
        classes = config.plan.classes or config.data.synthetic_classes
    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = Precision.choose(config.train.precision, here).name
    # Rate 0 is drop path's worst case: no sample is left out.
    model = config.model.model_copy(update={"drop_path": 0.0, "weights": None})
    train = config.train.model_copy(update={"precision": precision, "compile": False})
    config = config.model_copy(update={"model": model, "train": train})

    with torch.device("meta"):
        module = initial.initial_model(config, [""] * classes)
    # Memory that is never written takes no room, so the weights may be real. DDP needs that.
    module.to_empty(device="cpu")
    with pretend_ranks(ranks):
        step = build.train_step(config, module, layout, World(size=ranks))
        step.watch = None
        size = layout.pass_size(train.batch_size, train.micro_batch_size)
        widest = max(map(len, step.shares))
        plan = Plan(step.model.layout, precision, classes, passes=-(-widest // size))
        # All passes but the last are alike, so the first of them stands for the rest.
        step.shares = [range(widest - size * max(0, plan.passes - 2))] * layout.tp
        if isinstance(ddp := step.model.wrapped, DistributedDataParallel):
            ddp.register_comm_hook(ddp.process_group, _reduce_bucket)
        with FakeTensorMode(allow_non_fake_inputs=True):
            _trace(step, plan)
    if config.ema.enabled:
        plan.memory["EMA"] = plan.memory["weights"]
    return plan


def _reduce_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own all-reduce, with the result that a fake collective does not hand back."""
    dist.all_reduce(bucket.buffer(), group=group)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _nbytes(tensors: Iterable[Any]) -> int:
    shards = [local(tensor) for tensor in tensors if isinstance(tensor, Tensor)]
    return sum(shard.numel() * shard.element_size() for shard in shards)


def _trace(step: TrainStep, plan: Plan) -> None:
    model, layout, module = step.model, plan.layout, step.model.swin
    trace = Trace()
    starts: list[int] = []  # how many collectives came before each pass
    held: list[int] = []  # the bytes alive at the end of each forward

    def note(name: str, mode: str, x: Tensor) -> None:
        if len(starts) == 1:
            plan.activations.append((name, mode, str(rules.ACTIVATIONS[mode]), str(list(x.shape))))

    def note_input(name: str, mode: str, _: object, args: tuple[Tensor, ...]) -> None:
        note(name, mode, args[0])

    module.register_forward_pre_hook(lambda *_: starts.append(len(trace.collectives)), prepend=True)
    module.register_forward_pre_hook(partial(note_input, "images", "batch"))
    for index, (stage, mode) in enumerate(zip(module.stages, layout.stages, strict=True)):
        stage.register_forward_pre_hook(partial(note_input, f"stages.{index}", mode))
    module.register_forward_hook(lambda _, __, logits: note("logits", "batch", logits))
    module.register_forward_hook(lambda *_: held.append(trace.live_bytes()))

    count, dtype = len(step.shares[0]), step.precision.dtype
    images = torch.zeros(count, 3, *module.image_size, dtype=dtype)
    with trace:
        step.backward(0, images, torch.zeros(count, plan.classes, dtype=dtype))
        step.clip()
        step.optimizer.step()

    axes = {dist.GroupMember.WORLD.group_name: "dp x tp"}  # type: ignore[union-attr]
    if layout.dp * layout.tp > 1:
        axes |= {model.mesh.get_group(axis).group_name: axis for axis in ("dp", "tp")}
    for index, (group, kind, nbytes) in enumerate(trace.collectives):
        times = plan.passes - 1 if plan.passes > 1 and index < starts[1] else 1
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


def _show(title: str, header: str, rows: Iterable[Iterable[str]]) -> None:
    table = Table(title=title, title_justify="left", box=None, min_width=60)
    for name in header.split("|"):
        is_number = name in ("calls", "MiB", "bytes")
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    terminal.console.print("", table, markup=False, sep="\n")


def _sizes(nbytes: int) -> tuple[str, str]:
    return f"{nbytes / 2**20:,.1f}", f"{nbytes:,}"


def run(config: Config) -> None:
    plan = make_plan(config)
    height, width = config.data.size
    print(
        f"{config.model.name} at {height} x {width} px with {plan.classes:,} classes, "
        f"{plan.precision}, recompute {config.train.recompute}\n"
        f"{plan.layout.dp * plan.layout.tp:,} ranks as {plan.layout}; "
        f"batch {config.train.batch_size:,} in "
        f"{plan.passes} forward {'pass' if plan.passes == 1 else 'passes'} a step"
    )
    _show("Parameters", "name|[dp, tp]|whole shape|local shape", plan.parameters)
    _show("Activations of one pass", "name|mode|[dp, tp]|local shape", plan.activations)
    memory = plan.memory | {"total": sum(plan.memory.values())}
    _show("Memory per rank", "what|MiB|bytes", [(k, *_sizes(v)) for k, v in memory.items()])
    traffic = [(*key, str(plan.calls[key]), *_sizes(n)) for key, n in sorted(plan.traffic.items())]
    _show("Collectives per step", "axis|kind|calls|MiB|bytes", traffic)
    print(
        "\nThis is the worst case: drop path drops no sample. Activations are what a pass holds\n"
        "for backward, traced with the CPU's operators; on a GPU they are an estimate. Bytes are\n"
        "those of each collective's whole tensor. DDP sends its bytes in buckets of about 25 MiB."
    )
    if config.task.teacher:
        print("The teacher is not counted. Each rank holds it whole.")
