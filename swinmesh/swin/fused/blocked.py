"""The back end in PyTorch operators, for the CPU and for fp64.

It takes a few samples at a time through a whole branch. The branch's wide tensors so stay in the
cache, and are small enough for the allocator to reuse instead of mapping them afresh.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.fused.blocked_mixers import Attention, Gelu
from swinmesh.swin.fused.interface import Gradients, Held, Job, Weights

BLOCK_ROWS = 3200
BLOCK_VALUES = 2**22
"""The most rows in a block and values in its widest tensor, unless one sample has more."""


class _Rows(NamedTuple):
    """One block's place in a tensor of [samples, tokens, channels]."""

    samples: slice
    """Among the kept ones."""
    flat: Tensor | None
    """The index of each row among all tokens; None if the rows are `samples`, as they lie."""
    scale: Tensor | None

    def read(self, stream: Tensor) -> Tensor:
        """[samples, tokens, channels]; a view if `flat` is None."""
        if self.flat is None:
            return stream[self.samples]
        rows = stream.flatten(0, 1).index_select(0, self.flat.flatten())
        return rows.view(*self.flat.shape, -1)

    def write(self, stream: Tensor, rows: Tensor) -> None:
        if self.flat is None:
            stream[self.samples] = rows
        else:
            stream.flatten(0, 1).index_copy_(
                0, self.flat.flatten(), rows.flatten(0, 1).to(stream.dtype)
            )

    def add(self, out: Tensor, stream: Tensor, rows: Tensor, scale: Tensor | None) -> None:
        """Write `stream + rows * scale` into `out`, which may be `stream`. `rows` is used up."""
        if self.flat is not None:
            if out is not stream:
                self.write(out, self.read(stream))
            rows = rows.to(out.dtype) if scale is None else rows.to(out.dtype).mul_(scale)
            out.flatten(0, 1).index_add_(0, self.flat.flatten(), rows.flatten(0, 1))
        elif scale is None:
            torch.add(stream[self.samples], rows, out=out[self.samples])
        else:
            torch.addcmul(stream[self.samples], rows, scale, out=out[self.samples])


def _block_count(job: Job, weights: Weights, x: Tensor) -> int:
    if not x.is_cpu or type(x) is not Tensor:
        return 1  # A GPU is fastest on large operands, and fake tensors have no cache to stay in.
    most = min(BLOCK_ROWS, BLOCK_VALUES // max(weights.first.shape))
    rows_in_sample = max(1, x[0].numel() // weights.first.shape[1])
    count = len(x if job.kept.samples is None else job.kept.samples)
    return -(-count // max(1, most // rows_in_sample))


def _blocks(job: Job, stream: Tensor, blocks: int) -> Iterator[_Rows]:
    """Cut the kept samples into blocks of about equal size."""
    (count, tokens, _), (samples, scale), index = stream.shape, job.kept, None
    if samples is not None and len(samples) == count:
        samples = None
    if samples is not None or job.order is not None:
        samples = torch.arange(count, device=stream.device) if samples is None else samples
        order = torch.arange(tokens, device=stream.device) if job.order is None else job.order
        index, count = torch.add(order, samples[:, None], alpha=tokens), len(samples)
    for block in range(blocks):
        part = slice(count * block // blocks, count * (block + 1) // blocks)
        yield _Rows(
            part,
            None if index is None else index[part],
            None if scale is None else scale[part, None, None],
        )


class _Branch:
    """A branch's arithmetic on one block of rows."""

    def __init__(self, job: Job, weights: Weights) -> None:
        self.job = job
        self.exact = torch.promote_types(job.dtype, torch.float32)
        """The dtype of norms and of sums over blocks."""
        self.gain, self.shift = weights.gain.to(self.exact), weights.shift.to(self.exact)
        self.identity = torch.ones_like(self.gain), torch.zeros_like(self.gain)
        """A gain and a shift that change nothing. torch's norm is twice as fast with them."""
        self.cast: Any = Weights._make(w if w is None else w.to(job.dtype) for w in weights)
        self.mixer: Attention | Gelu | None = None
        if job.windows is not None:
            self.mixer = Attention(self.cast, job.windows)
        elif weights.second is not None:
            self.mixer = Gelu(self.cast)

    def affine(self, normed: Tensor) -> Tensor:
        return torch.addcmul(self.shift, normed, self.gain).to(self.job.dtype)

    def forward(self, rows: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        rows = rows.reshape(-1, len(self.gain)).to(self.exact)
        normed, _, rstd = torch.native_layer_norm(
            rows, rows.shape[1:], *self.identity, self.job.eps
        )
        held = normed.to(self.job.dtype), rstd
        if self.mixer is None:
            return F.linear(self.affine(normed), self.cast.first, self.cast.first_bias), held
        mixed, more = self.mixer.forward(self.affine(normed), self.job.recompute)
        return F.linear(mixed, self.cast.second, self.cast.second_bias), held + more

    def backward(self, d_rows: Tensor, held: Any, sums: "_Sums", wants_input: bool) -> Any:
        normed, rstd, *more = held
        inputs, d_wide = self.affine(normed), d_rows
        if self.mixer is not None:
            mixed, more = self.mixer.restore(inputs, more)
            sums.add_linear("second", d_rows, mixed)
            d_wide = self.mixer.backward(d_rows @ self.cast.second, more)
        sums.add_linear("first", d_wide, inputs)
        if not (wants_input or sums.wanted["gain"] or sums.wanted["shift"]):
            return None
        # Rows that are already normalised have a mean of 0 and a deviation of 1.
        d_normed, d_gain, d_shift = torch.ops.aten.native_layer_norm_backward(
            (d_wide @ self.cast.first).to(self.exact),
            normed.to(self.exact),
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


class _Sums:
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


class Blocked:
    name = "blocked"

    def forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Held:
        branch, held = _Branch(job, weights), []
        for rows in _blocks(job, x, _block_count(job, weights, x)):
            inputs = rows.read(x)
            outputs, kept = branch.forward(inputs)
            if job.adds:
                rows.add(out, x, outputs.view_as(inputs), rows.scale)
            else:
                out[rows.samples] = outputs.view(-1, *out.shape[1:])
            if job.recompute is not None:
                held.append(kept)
        return held

    def backward(
        self,
        job: Job,
        weights: Weights,
        held: Held,
        d_out: Tensor,
        d_x: Tensor | None,
        wanted: tuple[bool, ...],
    ) -> Gradients:
        branch = _Branch(job, weights)
        sums = _Sums(wanted, branch.exact)
        blocks = _blocks(job, d_out if d_x is None else d_x, len(held))
        for rows, kept in zip(blocks, held, strict=True):
            stream = rows.read(d_out) if job.adds else d_out[rows.samples]
            d_rows = stream if rows.scale is None else stream * rows.scale
            d_normed = branch.backward(
                d_rows.flatten(0, 1).to(job.dtype), kept, sums, d_x is not None
            )
            rstd: Any = kept[1]
            if d_x is not None and job.adds:
                rows.add(d_x, d_out, d_normed.view_as(stream), rstd.view(*stream.shape[:2], 1))
            elif d_x is not None:
                rows.write(d_x, d_normed.mul_(rstd).view(len(stream), -1, d_x.shape[2]))
        if isinstance(branch.mixer, Attention):
            for name, gradient in branch.mixer.gradients().items():
                sums.add(name, gradient)
        return [sums.totals.get(name) for name in Weights._fields]
