"""The state that a CUDA graph depends on. A replay runs no Python, so it would miss a change."""

from typing import Any

from torch import Tensor, nn

from swinmesh.engine.graphs.capture import is_stock_adam
from swinmesh.engine.step import TrainStep
from swinmesh.swin import stock
from swinmesh.swin.model import Swin


def obstacle(step: TrainStep) -> str | None:
    """Why this step cannot be captured; None if it can."""
    if step.model.layout.sharded:
        return f"the layout {step.model.layout} has collectives inside its passes"
    if step.has_own_loss:
        return f"the task {type(step.task).__name__} has a loss of its own"
    for name, module in step.model.module.named_modules():
        holder = type(module) in (Swin, nn.ModuleList) and "forward" not in vars(module)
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
    """A snapshot of what hooks could change between steps, cheap enough to compare each step."""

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
        task = (
            step.task,
            step.has_own_loss,
            None if step.task.weights is None else step.task.weights.data_ptr(),
        )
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
