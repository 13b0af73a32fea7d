"""LAMB (You et al., 2020): Adam's direction, scaled for each tensor by a trust ratio."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from swinmesh.parallel.sbp import local, whole_norms


class Lamb(Optimizer):
    """`w -= lr * r * (u + weight_decay * w)`, where u is Adam's update and r the trust ratio.

    `trust_ratio` chooses r, from norms of whole tensors, also when they are DTensors:

    - `oneflow`: |w| / |u|
    - `paper`: |w| / |u + weight_decay * w|
    - `timm`: as `paper`, but 1 for tensors without weight decay

    r is 1 if either norm is 0. Without `decoupled_decay`, `weight_decay * w` is added to the
    gradient instead. The step does not clip gradients.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        decoupled_decay: bool = True,
        trust_ratio: Literal["oneflow", "paper", "timm"] = "oneflow",
    ) -> None:
        if min(lr, eps, weight_decay) < 0:
            raise ValueError(f"lr, eps and weight_decay must be >= 0: {lr}, {eps}, {weight_decay}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        if trust_ratio not in ("oneflow", "paper", "timm"):
            raise ValueError(f"trust_ratio is oneflow, paper or timm, not {trust_ratio!r}")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "decoupled_decay": decoupled_decay,
            "trust_ratio": trust_ratio,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        work = []
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                work.append((group, params, self._updates(group, params)))
        if not work:
            return loss
        every = [p for _, params, _ in work for p in params]
        shards = [local(p) for p in every] + [u for _, _, updates in work for u in updates]
        weight_norms, update_norms = whole_norms(shards, like=every * 2).chunk(2)
        usable = (weight_norms > 0) & (update_norms > 0)
        ratios = torch.where(usable, weight_norms / update_norms, 1.0)

        by_group = ratios.split([len(params) for _, params, _ in work])
        for (group, params, updates), ratio in zip(work, by_group, strict=True):
            weights, decay = [local(p) for p in params], self._decoupled(group)
            if decay and group["trust_ratio"] == "oneflow":
                torch._foreach_add_(updates, weights, alpha=decay)
            if group["weight_decay"] or group["trust_ratio"] != "timm":
                torch._foreach_mul_(updates, ratio.unbind())
            torch._foreach_add_(weights, updates, alpha=-group["lr"])
        return loss

    @staticmethod
    def _decoupled(group: dict[str, Any]) -> float:
        return group["weight_decay"] if group["decoupled_decay"] else 0.0

    def _updates(self, group: dict[str, Any], params: list[Tensor]) -> list[Tensor]:
        """Advance the moments; return this rank's shards of what the trust ratio measures."""
        states = [self.state[p] for p in params]
        for p, state in zip(params, states, strict=True):
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
            state["step"] += 1
        weights = [local(p) for p in params]
        grads = [local(p.grad) for p in params if p.grad is not None]
        means = [local(state["exp_avg"]) for state in states]
        squares = [local(state["exp_avg_sq"]) for state in states]

        if group["weight_decay"] and not group["decoupled_decay"]:
            grads = list(torch._foreach_add(grads, weights, alpha=group["weight_decay"]))
        beta1, beta2 = group["betas"]
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

        roots = torch._foreach_sqrt(squares)
        if group["bias_correction"]:
            torch._foreach_div_(roots, [(1 - beta2 ** s["step"]) ** 0.5 for s in states])
        torch._foreach_add_(roots, group["eps"])
        updates = list(torch._foreach_div(means, roots))
        if group["bias_correction"]:
            torch._foreach_div_(updates, [1 - beta1 ** s["step"] for s in states])
        if (decay := self._decoupled(group)) and group["trust_ratio"] != "oneflow":
            torch._foreach_add_(updates, weights, alpha=decay)
        return updates
