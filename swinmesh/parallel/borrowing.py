"""Catching an edit of a stage on `heads` that uses weights from outside it.

Each rank has the whole gradient there. Added up as the weight's other gradients are, it would
count once for each rank.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from swinmesh.errors import UserError, first_few


def _leaves(out: Tensor, start: Tensor) -> set[Tensor]:
    """The parameters that autograd reaches from `out` without passing `start`."""
    seen: set[Any] = {None, start.grad_fn}
    waiting: list[Any] = [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def forbid(layer: nn.Module, title: str, foreign: Callable[[], dict[str, Tensor]]) -> None:
    """Raise in the first pass with gradients, if `layer` or its hooks use a `foreign` weight."""
    inputs: list[Tensor] = []

    def check(_: nn.Module, __: object, out: Tensor) -> None:
        start = inputs.pop()
        if not out.requires_grad:
            return
        for handle in handles:
            handle.remove()
        used = _leaves(out, start)
        if names := [name for name, weight in foreign().items() if weight in used]:
            raise UserError(
                f"{title} is on heads, and uses {first_few(names, 3)} from outside it. Make that "
                "a parameter of the stage's merge, or put the stage on batch in parallel.stages."
            )

    handles = [
        layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True),
        layer.register_forward_hook(check),
    ]
