"""The training step on fixed buffers: graphs for each shape of pass, and one for the update.

On a CPU nothing is captured, and the same functions run on the same buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swinmesh.engine.step import Outcome, Pass, TrainStep
from swinmesh.parallel.flat_gradients import FlatGradients
from swinmesh.swin.calls import is_compiled
from swinmesh.swin.drop_path import FixedPlan, Planned
from swinmesh.swin.split import locate

Pause = Callable[[], None]
Work = Callable[[Pause], None]
"""It calls its argument wherever one of its graphs ends and the next begins."""


def _go_on() -> None:
    """The pause in which nothing happens."""


class _Recorder:
    """Captures graphs into one memory pool.

    A work leaves no result there, so works replay in any order. But its own graphs pass tensors to
    each other in the pool, so no other work may replay during its pauses.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        if self._cuda:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def warm_up(self, works: list[Work]) -> None:
        """Run each once on the capturing stream. Kernels cannot compile during a capture."""
        if self._cuda:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream if self._cuda else None):
            for work in works:
                work(_go_on)
        if self._cuda:
            torch.cuda.synchronize()

    def record(self, work: Work) -> Work:
        if not self._cuda:
            return work
        graphs: list[torch.cuda.CUDAGraph] = []
        capture = ExitStack()

        def next_graph() -> None:
            capture.close()
            graphs.append(graph := torch.cuda.CUDAGraph())
            # Other threads, such as NCCL's watchdog, keep calling CUDA during the capture.
            capture.enter_context(
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            )

        try:
            # A capture that fails leaves its stream as the current one; this undoes that.
            with torch.cuda.stream(self._stream), capture:
                next_graph()
                work(next_graph)
        except Exception:
            # After a failure, older releases of torch leave the allocator in its capturing state,
            # in which it frees no tensor that two streams have used. Later ones raise here.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
                torch._C._cuda_releasePool(self._stream.device.index, self._pool)
            raise
        return partial(_replay, graphs)


def _replay(graphs: list[torch.cuda.CUDAGraph], pause: Pause) -> None:
    graphs[0].replay()
    for graph in graphs[1:]:
        pause()
        graph.replay()


class CapturedStep:
    """Replays `step` as CUDA graphs, for batches of the shape that `passes` were split from.

    No graph contains a collective, so each rank can replay the graphs that fit its own drop-path
    masks. A pass has one graph for each bucket of `gradients`, so that a bucket's all-reduce can
    start between two replays and overlap with the rest of backward.
    """

    def __init__(self, step: TrainStep, passes: list[Pass]) -> None:
        self.step, module = step, step.model.swin
        self.captures_update = _can_capture_update(step)
        self._images, self._targets = passes[0].images.clone(), passes[0].targets.clone()
        count = sum(len(one.images) for one in passes)
        self.shapes = (count, *self._images.shape[1:]), (count, *self._targets.shape[1:])
        """The shapes of the images and targets that it accepts."""
        self._geometry = locate(module, self._images)
        """The graphs read these tensors; this reference keeps them alive after a cache eviction."""
        dp = step.model.mesh.get_group("dp") if step.model.layout.dp > 1 else None
        self.gradients = FlatGradients(module, dp)
        self.loss = self._images.new_zeros(())
        """The loss summed over the passes since the last `reset`."""
        self._logits = self._targets.new_zeros(len(self._targets), *module.output_shape)
        self._lr, self._outcome = self._images.new_zeros(()), self._images.new_zeros(2)

        skip, compiled = module.settings.drop_mode == "skip", is_compiled(module.embed)
        sizes = dict.fromkeys(len(one.images) for one in passes)
        self.plans = {
            size: FixedPlan(module.drop_rates, self._images[:size], skip=skip, compiled=compiled)
            for size in sizes
        }

    def capture(self) -> None:
        """Capture all graphs. They reserve a pass's memory, which an eager pass cannot reuse."""
        # The largest comes first, so that the others fit in the memory that it leaves.
        works = {
            (size, level): partial(self._pass, size, kept)
            for size, plan in self.plans.items()
            for level, kept in reversed(list(enumerate(plan.levels)))
        }
        recorder = _Recorder(self._images.device)
        recorder.warm_up(list(works.values()))
        self._graphs = {shape: recorder.record(work) for shape, work in works.items()}
        self._update_graph = self._record_update(recorder) if self.captures_update else None
        self.reset()

    def __call__(self, step: int, lr: float, images: Tensor, targets: Tensor) -> Outcome:
        self.backward(self.step.passes(step, images, targets))
        return self.update(lr)

    def backward(self, passes: list[Pass]) -> None:
        self.reset()
        self.step.logits = []
        for one in passes:
            self.replay(one, pause=self.gradients.reduce_next if one is passes[-1] else _go_on)
            self.step.logits.append(self._logits[: len(one.images)].clone())
        self.gradients.finish()

    def replay(self, one: Pass, level: int | None = None, pause: Pause = _go_on) -> None:
        """Add a pass to the loss and to `gradients`; by default, at the first level that fits."""
        size = len(one.images)
        self._images[:size].copy_(one.images)
        self._targets[:size].copy_(one.targets)
        fitting = self.plans[size].load(one.keep)
        self._graphs[size, fitting if level is None else level](pause)

    def update(self, lr: float) -> Outcome:
        if self._update_graph is None:
            self._update(lr)
        else:
            self._lr.fill_(lr)
            self._update_graph(_go_on)
        self.step.set_rate(lr)  # for hooks to read
        loss, grad_norm = self._outcome.clone()
        return Outcome(loss, grad_norm, lr)

    def reset(self) -> None:
        self.gradients.buffer.zero_()
        self.loss.zero_()

    def _pass(self, size: int, kept: Planned, pause: Pause) -> None:
        step, gradients, segments = self.step, self.gradients, Segments()
        stages = [step.model.swin.stages[index] for index in gradients.first_stages]
        with _fresh_leaves(step.model.module) as leaves:
            with step.precision.autocast(), segments.cutting_before(stages):
                more = step.task.model_inputs(self._targets[:size])
                logits = step.model.module(self._images[:size], kept, **more)
            self._logits[:size].copy_(logits.detach())
            self.loss += step.backpropagate(logits, self._targets[:size], self._images[:size])
            for number, bucket in enumerate(gradients.buckets):
                if number:
                    pause()
                    segments.resume()
                gradients.take(bucket, [leaves[weight] for weight in gradients.weights[bucket]])

    def _update(self, lr: float | Tensor) -> None:
        for weight, gradient in zip(self.gradients.weights, self.gradients.views, strict=True):
            weight.grad = gradient
        try:
            grad_norm = self.step.clip()
            self.step.update(lr, skip=~grad_norm.isfinite())
        finally:
            self.step.model.zero_grad()
        torch.stack([self.loss, grad_norm], out=self._outcome)

    def _record_update(self, recorder: _Recorder) -> Work:
        def work(_: Pause) -> None:
            self._update(self._lr)

        groups = self.step.optimizer.param_groups
        before = [group["capturable"] for group in groups]
        with restored(self.step.scaler.tensors()):
            # A skipped step creates the optimizer's state, and changes none of it.
            self.gradients.buffer.fill_(torch.nan)
            recorder.warm_up([work])
        try:
            for group in groups:
                group["capturable"] = True
            return recorder.record(work)
        finally:
            for group, capturable in zip(groups, before, strict=True):
                group["capturable"] = capturable
            self.step.set_rate(0.0)


def is_stock_adam(optimizer: torch.optim.Optimizer) -> bool:
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not hooked


def _can_capture_update(step: TrainStep) -> bool:
    """Only fused Adam and AdamW keep their step count on the device, as a capture needs.

    On CUDA they read a learning-rate tensor as fp32, which is too coarse for an fp64 run.
    """
    exact_rate = step.precision.dtype == torch.float32 or step.precision.device.type == "cpu"
    return step.skips_on_device and is_stock_adam(step.optimizer) and exact_rate


@contextmanager
def _fresh_leaves(module: nn.Module) -> Iterator[dict[Tensor, Any]]:
    """Swap each parameter for a new one over the same memory.

    DDP hooks the originals, and ties their gradients to a stream that a capture may not touch.
    """
    leaves: dict[Tensor, Any] = {
        weight: nn.Parameter(weight.detach(), weight.requires_grad)
        for weight in module.parameters()
    }
    places = [
        (layer, name, weight)
        for layer in module.modules()
        for name, weight in layer.named_parameters(recurse=False)
    ]
    try:
        for layer, name, weight in places:
            setattr(layer, name, leaves[weight])
        yield leaves
    finally:
        for layer, name, weight in places:
            setattr(layer, name, weight)


@contextmanager
def restored(tensors: list[Tensor]) -> Iterator[None]:
    """Restore the tensors' values on exit."""
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.detach().copy_(values)


class _Stop(torch.autograd.Function):
    """The identity on a detached `x`, whose backward puts the gradient into a list.

    `anchor` is an empty leaf, which is only there so that the output requires a gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, handover: list[Tensor]) -> Tensor:
        ctx.handover = handover
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.handover.append(gradient)
        return None, None, None


class _Resume(torch.autograd.Function):
    """An empty tensor, whose backward takes the gradient of `x` out of that list."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, handover: list[Tensor]) -> Tensor:
        ctx.handover = handover
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.handover.pop(), None


class Segments:
    """A backward pass in segments, which stop at the inputs of given layers.

    The loss's own backward stops at the last cut, and each `resume` runs to the one before.

    A cut could be just `x.detach().requires_grad_()` and a later `x.backward(gradient)`. But that
    holds `x` and its gradient until backward ends, while `_Stop` and `_Resume` let autograd free
    both.
    """

    def __init__(self) -> None:
        self._roots: list[Tensor] = []

    @contextmanager
    def cutting_before(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """Run the forward pass inside this."""
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._cut))
            yield

    def _cut(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *others = inputs
        handover: list[Tensor] = []
        self._roots.append(_Resume.apply(x, handover))
        return _Stop.apply(x.detach(), x.new_empty(0, requires_grad=True), handover), *others

    def resume(self) -> None:
        root = self._roots.pop()
        root.backward(torch.empty_like(root))
