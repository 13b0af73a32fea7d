"""For the blocked back end, a branch's arithmetic on one block of rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.fused.blocked_mixers import Attention, Gelu
from swinmesh.swin.fused.interface import Job, Weights


def buffers(
    job: Job, weights: Weights, like: Tensor, samples: int, length: int
) -> tuple[Tensor | None, ...]:
    """Allocate what a block saves for backward. In a lane's thread, malloc would mmap each step.

    They are the input rows, the norm's reciprocal deviations, V2's normalised output, and the
    mixer's own.
    """
    rows, exact = samples * length, torch.promote_types(job.dtype, torch.float32)
    holds = job.recompute in ("none", "cheap")

    def new(*shape: int, wanted: bool, narrow: bool = True) -> Tensor | None:
        return like.new_empty(shape, dtype=job.dtype if narrow else exact) if wanted else None

    mixer: list[Tensor | None] = []
    if job.windows is not None:
        mixer = Attention.buffers(new, weights, job.windows, samples, job.recompute)
    elif weights.second is not None:
        mixer = Gelu.buffers(new, weights, rows, job.recompute)
    trains, width = job.recompute is not None, 0 if weights.gain is None else len(weights.gain)
    after = job.post_norm and holds and width > 0
    return (
        new(rows, weights.first.shape[1], wanted=trains),
        new(rows, 1, wanted=after or (trains and not job.post_norm), narrow=False),
        new(rows, width, wanted=after),
        *mixer,
    )


class Sums:
    """The wanted gradients, added up block by block."""

    def __init__(self, wanted: tuple[bool, ...], dtype: torch.dtype) -> None:
        self.wanted, self.dtype = dict(zip(Weights._fields, wanted, strict=True)), dtype
        self.totals: dict[str, Tensor] = {}

    def add(self, name: str, part: Tensor) -> None:
        if name in self.totals:
            self.totals[name] += part
        elif self.wanted[name]:
            self.totals[name] = part.to(self.dtype)

    def add_linear(self, name: str, d_outputs: Tensor, inputs: Tensor) -> None:
        if name in self.totals and inputs.dtype == self.dtype:
            self.totals[name].addmm_(d_outputs.t(), inputs)
        elif self.wanted[name]:
            self.add(name, d_outputs.t() @ inputs)
        if self.wanted[f"{name}_bias"]:
            self.add(f"{name}_bias", d_outputs.sum(0, dtype=self.dtype))


class _Norm:
    """A layer norm whose backward needs only its normalised rows."""

    def __init__(self, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> None:
        self.gain, self.shift, self.eps, self.dtype = gain.to(dtype), shift.to(dtype), eps, dtype
        self.identity = torch.ones_like(self.gain), torch.zeros_like(self.gain)
        """A gain and a shift that change nothing. torch's norm is twice as fast with them."""

    def normalise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows.to(self.dtype)
        normed, _, rstd = torch.native_layer_norm(rows, rows.shape[1:], *self.identity, self.eps)
        return normed, rstd

    def affine(self, normed: Tensor) -> Tensor:
        return torch.addcmul(self.shift, normed, self.gain)

    def forward(self, rows: Tensor, held_normed: Tensor | None, held_rstd: Any) -> Tensor:
        if held_normed is None:
            rows = rows.to(self.dtype)
            return F.layer_norm(rows, rows.shape[1:], self.gain, self.shift, self.eps)
        normed, rstd = self.normalise(rows)
        held_normed.copy_(normed)
        held_rstd.copy_(rstd)
        return self.affine(normed)

    def backward(self, d_rows: Tensor, normed: Tensor, rstd: Tensor, sums: Sums) -> Tensor:
        """The input's gradient, which the caller must still multiply by `rstd`."""
        # Rows that are already normalised have a mean of 0 and a deviation of 1.
        d_normed, d_gain, d_shift = torch.ops.aten.native_layer_norm_backward(
            d_rows.to(self.dtype),
            normed.to(self.dtype),
            normed.shape[1:],
            torch.zeros_like(rstd),
            torch.ones_like(rstd),
            self.gain,
            self.shift,
            [True, True, True],
        )
        sums.add("gain", d_gain)
        sums.add("shift", d_shift)
        return d_normed


class Branch:
    def __init__(self, job: Job, weights: Weights) -> None:
        self.dtype = job.dtype
        self.exact = torch.promote_types(job.dtype, torch.float32)
        """The dtype of norms and of sums over blocks."""
        norm = None
        if weights.gain is not None and weights.shift is not None:
            norm = _Norm(weights.gain, weights.shift, job.eps, self.exact)
        self.before = None if job.post_norm else norm
        self.after = norm if job.post_norm else None
        self.cast: Any = Weights._make(w if w is None else w.to(job.dtype) for w in weights)
        self.mixer: Attention | Gelu | None = None
        if job.windows is not None:
            self.mixer = Attention(self.cast._replace(scale=weights.scale), job.windows)
        elif weights.second is not None:
            self.mixer = Gelu(self.cast)

    def forward(self, rows: Tensor, held: Any) -> Tensor:
        """It fills those of `held` that are not None."""
        x = rows.reshape(-1, self.cast.first.shape[1])
        if self.before:
            x = self.before.forward(x, held[0], held[1])
        elif held[0] is not None:
            x = held[0].copy_(x)
        x = x.to(self.dtype)
        y = self._last_linear(x if self.mixer is None else self.mixer.forward(x, held[3:]))
        return self.after.forward(y, held[2], held[1]) if self.after else y

    def _last_linear(self, x: Tensor) -> Tensor:
        if self.mixer is None:
            return F.linear(x, self.cast.first, self.cast.first_bias)
        return F.linear(x, self.cast.second, self.cast.second_bias)

    def backward(self, d_y: Tensor, held: Any, sums: Sums, wants_input: bool) -> tuple[Any, Any]:
        """The rows' gradient and, for V1, the per-row factor that the caller must apply to it."""
        rows, rstd, normed, *more = held
        x = mixed = self.before.affine(rows).to(self.dtype) if self.before else rows
        if self.mixer is not None:
            mixed, more = self.mixer.restore(x, more)
        if self.after:
            if normed is None:
                normed, rstd = self.after.normalise(self._last_linear(mixed))
            d_y = self.after.backward(d_y, normed, rstd, sums).mul_(rstd)
        d_wide = d_y = d_y.to(self.dtype)
        if self.mixer is not None:
            sums.add_linear("second", d_y, mixed)
            d_wide = self.mixer.backward(d_y @ self.cast.second, more)
        sums.add_linear("first", d_wide, x)
        if self.before and (wants_input or sums.wanted["gain"] or sums.wanted["shift"]):
            return self.before.backward(d_wide @ self.cast.first, rows, rstd, sums), rstd
        return d_wide @ self.cast.first if wants_input else None, None

    def finish(self, sums: Sums) -> None:
        """After the last block's backward."""
        if isinstance(self.mixer, Attention):
            for name, gradient in self.mixer.gradients().items():
                sums.add(name, gradient)
