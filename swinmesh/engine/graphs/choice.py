"""`train.cuda_graphs`: whether steps are replayed, decided by all ranks together."""

import logging
import math
from typing import Any

from torch import Tensor, nn

from swinmesh.engine.graphs import rehearsal
from swinmesh.engine.graphs.capture import CapturedStep, is_stock_adam
from swinmesh.engine.step import Outcome, TrainStep
from swinmesh.runtime.ranks import OWN
from swinmesh.runtime.world import World
from swinmesh.swin import stock
from swinmesh.swin.model import Swin

log = logging.getLogger(__name__)

REST_OF_LOOP = 4e-3
"""Estimated host seconds per step outside forward and backward: the batch, update and hooks."""


class Steps:
    """Runs each step as a graph replay while the graphs are valid, and otherwise through `step`."""

    def __init__(self, step: TrainStep, world: World) -> None:
        self.step, self.world = step, world
        self.captured: CapturedStep | None = None
        self._asked = step.settings.cuda_graphs is True

    def prepare(self) -> None:
        """Capture graphs if possible and wanted. All ranks call it, once for each image size."""
        step, device = self.step, self.world.device
        step.model.flat = None
        if not (self._asked or (step.settings.cuda_graphs == "auto" and device.type == "cuda")):
            return
        if reason := self._first(obstacle(step)):
            return self._decline(reason, warn=self._asked)
        needed = math.inf
        if not self._asked:
            host, total = self._slowest(rehearsal.time_ordinary(step))
            if (needed := host + REST_OF_LOOP) <= total:
                return self._decline(f"the host needs {_ms(needed)} a step, the GPU {_ms(total)}")
        captured, fault = None, None
        try:
            captured, gaps = rehearsal.capture_and_check(step)
            for what, gap, limit in gaps:
                if not gap <= limit:
                    fault = f"a replay is off by {gap:.2g} in {what}, and the limit is {limit:g}"
        except Exception as error:  # whatever a driver or a library refuses to capture
            fault = f"capturing failed with {_cause(error)}"
            step.model.zero_grad()
        if (fault := self._first(fault)) or captured is None:
            return self._decline(f"{fault}. See `swinmesh doctor`", warn=True)
        if not self._asked:
            total = self._slowest(rehearsal.time_captured(captured)).total
            if total >= needed:
                return self._decline(f"a replay takes {_ms(total)}, an ordinary step {_ms(needed)}")
        self.captured = captured
        self._assumptions = Assumptions(step, with_optimizer=captured.captures_update)
        step.model.flat = captured.gradients if self.world.size > 1 else None
        parts = "the whole step" if captured.captures_update else "forward and backward"
        how = "captured" if device.type == "cuda" else "on fixed buffers; a CPU captures nothing"
        log.info(f"CUDA graphs: {parts}, {how}")

    def __call__(self, step: int, lr: float, images: Tensor, targets: Tensor) -> Outcome:
        if self.captured is not None:
            other_batch = (images.shape, targets.shape) != self.captured.shapes
            change = "the batch changed its shape" if other_batch else self._assumptions.broken()
            if change:
                self.release()
                # Each rank logs its own warning, since a hook may have changed only one rank.
                where = f" on rank {self.world.rank}" if self.world.rank else ""
                log.warning(f"No CUDA graphs{where}: {change} after step {step}.", extra=OWN)
        return (self.captured or self.step)(step, lr, images, targets)

    def release(self) -> None:
        """Go on without graphs, and free their memory."""
        self.captured = None

    def _first(self, reason: str | None) -> str | None:
        return next(filter(None, self.world.gather(reason)), None)

    def _slowest(self, times: rehearsal.Times) -> rehearsal.Times:
        return rehearsal.Times(*map(max, zip(*self.world.gather(times), strict=True)))

    def _decline(self, reason: str, *, warn: bool = False) -> None:
        if self.world.is_main:
            log.log(logging.WARNING if warn else logging.INFO, f"No CUDA graphs: {reason}.")


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def _cause(error: BaseException) -> str:
    """The original error. Ending a failed capture raises a second one that hides the cause."""
    while error.__context__:
        error = error.__context__
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}"


def obstacle(step: TrainStep) -> str | None:
    """Why this step cannot be captured; None if it can."""
    if step.model.layout.sharded:
        return f"the layout {step.model.layout} has collectives inside its passes"
    if step.has_own_loss:
        return f"the task {type(step.task).__name__} has a loss of its own"
    for name, module in step.model.module.named_modules():
        idle = (nn.Identity,) if name == "head" and not step.model.swin.num_classes else ()
        holder = type(module) in (Swin, nn.ModuleList, *idle) and "forward" not in vars(module)
        if stock.hooked(module):
            return f"a hook watches {name or 'the model'}"
        if not (holder or stock.unedited(module)):
            return f"{name or 'the model'} has been edited"
    for name, weight in step.model.module.named_parameters():
        if _watched(weight):
            return f"a hook watches {name}"
    return None


def _watched(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _layer(module: nn.Module) -> tuple[Any, ...]:
    own = vars(module)  # A new attribute may be a new `forward`.
    options = len(own), module.training, own.get("eps"), own.get("approximate")
    return type(module), options, *module._modules.values()


class Assumptions:
    """A snapshot of what hooks could change between steps, cheap enough to compare each step.

    A replay runs no Python, so it would miss a change.
    """

    def __init__(self, step: TrainStep, with_optimizer: bool) -> None:
        self._step = step
        self._modules = list(step.model.module.modules())
        self._hooks = [table for module in self._modules for table in stock.hook_tables(module)]
        self._parts = {"the model": self._model, "a parameter": self._weights}
        if with_optimizer:
            self._parts["the optimizer"] = self._optimizer
        self._then = {name: read() for name, read in self._parts.items()}

    def broken(self) -> str | None:
        """What has changed since the capture; None if nothing has."""
        if any(self._hooks):
            return "a hook was added"
        changed = (name for name, read in self._parts.items() if read() != self._then[name])
        return next((f"{name} changed" for name in changed), None)

    def _model(self) -> list[Any]:
        step, model = self._step, self._step.model.swin
        settings = step.settings, step.precision, model.settings, model.recompute
        read = (getattr(step.task, name) for name in getattr(step.task.loss, "reads", ()))
        task = step.task, *(x.data_ptr() if isinstance(x, Tensor) else x for x in read)
        return [
            *map(_layer, self._modules),
            *settings,
            *task,
            len(vars(step)),
            model.drop_rates.tobytes(),
        ]

    def _weights(self) -> list[Any]:
        weights = (w for m in self._modules for w in m._parameters.values() if w is not None)
        return [(w.data_ptr(), w.requires_grad, w.grad is None, _watched(w)) for w in weights]

    def _optimizer(self) -> list[Any]:
        optimizer = self._step.optimizer
        groups = [g | {"params": len(g["params"]), "lr": None} for g in optimizer.param_groups]
        state = [value.data_ptr() for slots in optimizer.state.values() for value in slots.values()]
        return [optimizer, is_stock_adam(optimizer), groups, state]
