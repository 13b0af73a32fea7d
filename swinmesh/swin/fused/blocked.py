"""The back end in PyTorch operators, for the CPU and for fp64.

It runs a whole branch on a few samples at a time. The branch's wide tensors then stay in the
cache, and are small enough for the allocator to reuse instead of mapping them afresh.
"""

from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.fused import lanes
from swinmesh.swin.fused.blocked_mixers import Attention, Gelu
from swinmesh.swin.fused.interface import NEIGHBOURS, Gradients, Held, Job, Weights

BLOCK_ROWS = 3200
BLOCK_VALUES = 2**22
"""The most rows in a block and values in its widest tensor, unless one sample has more."""


class _Rows(NamedTuple):
    """One block's place in a tensor of [samples, tokens, channels]."""

    samples: slice
    """Among the kept ones."""
    flat: Tensor | None
    """The index of each row among all tokens; None if the rows are `samples`, unpermuted."""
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
        """Write `stream + rows * scale` into `out`, which may be `stream`. It changes `rows`."""
        if self.flat is not None:
            if out is not stream:
                self.write(out, self.read(stream))
            rows = rows.to(out.dtype) if scale is None else rows.to(out.dtype).mul_(scale)
            out.flatten(0, 1).index_add_(0, self.flat.flatten(), rows.flatten(0, 1))
        elif scale is None:
            torch.add(stream[self.samples], rows, out=out[self.samples])
        else:
            torch.addcmul(stream[self.samples], rows, scale, out=out[self.samples])


def _rows(job: Job, stream: Tensor, block: slice) -> _Rows:
    (batch, tokens, _), (samples, scale), flat = stream.shape, job.kept, None
    if job.order is not None or samples is not None:
        samples = torch.arange(batch, device=stream.device) if samples is None else samples
        order = torch.arange(tokens, device=stream.device) if job.order is None else job.order
        flat = torch.add(order, samples[block, None], alpha=tokens)
    return _Rows(block, flat, None if scale is None else scale[block, None, None])


def _rows_in_sample(job: Job, weights: Weights, stream: Tensor) -> int:
    tokens = stream.shape[1] if job.order is None else len(job.order)
    return tokens // NEIGHBOURS if weights.second is None else tokens


def _cut(job: Job, weights: Weights, x: Tensor) -> list[list[slice]]:
    """The kept samples, by lane and then by block. All lanes have as many blocks."""
    count, rows = (
        len(x if job.kept.samples is None else job.kept.samples),
        _rows_in_sample(job, weights, x),
    )
    if not x.is_cpu or type(x) is not Tensor:
        # A GPU is fastest on large operands, and fake tensors have no cache to stay in.
        return [[slice(0, count)]]
    ways = lanes.count(count, rows)
    # Lanes share the cache.
    most = min(BLOCK_ROWS, BLOCK_VALUES // max(weights.first.shape)) // min(ways, 2)
    blocks = min(count // ways, -(-count // (ways * max(1, most // rows))))
    return [_split(lane, blocks) for lane in _split(slice(0, count), ways)]


def _split(whole: slice, parts: int) -> list[slice]:
    edges = [whole.start + (whole.stop - whole.start) * i // parts for i in range(parts + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


def _buffers(job: Job, weights: Weights, x: Tensor, block: slice) -> tuple[Tensor | None, ...]:
    """What a block saves for backward. In a lane's thread, malloc would map it anew each step."""
    samples, exact = block.stop - block.start, torch.promote_types(job.dtype, torch.float32)
    rows = samples * _rows_in_sample(job, weights, x)
    shapes: list[tuple[int, ...] | None] = []
    if job.windows is not None:
        shapes = Attention.held_shapes(weights, job.windows, samples, job.recompute)
    elif weights.second is not None:
        shapes = Gelu.held_shapes(weights, rows, job.recompute)
    mixer = (None if shape is None else x.new_empty(shape, dtype=job.dtype) for shape in shapes)
    if job.recompute is None:
        return None, None, *mixer
    normed = x.new_empty(rows, len(weights.gain), dtype=job.dtype)
    return normed, x.new_empty(rows, 1, dtype=exact), *mixer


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

    def forward(self, rows: Tensor, held: Any) -> Tensor:
        """It fills those of `held` that are not None."""
        rows, eps = rows.reshape(-1, len(self.gain)).to(self.exact), self.job.eps
        if held[0] is None:
            inputs = F.layer_norm(rows, rows.shape[1:], self.gain, self.shift, eps).to(
                self.job.dtype
            )
        else:
            normed, _, rstd = torch.native_layer_norm(rows, rows.shape[1:], *self.identity, eps)
            held[0].copy_(normed)
            held[1].copy_(rstd)
            inputs = self.affine(normed)
        if self.mixer is None:
            return F.linear(inputs, self.cast.first, self.cast.first_bias)
        return F.linear(
            self.mixer.forward(inputs, held[2:]), self.cast.second, self.cast.second_bias
        )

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
        cut = _cut(job, weights, x)
        held = [[_buffers(job, weights, x, block) for block in blocks] for blocks in cut]

        def run_lane(lane: int) -> None:
            branch = _Branch(job, weights)
            for block, buffers in zip(cut[lane], held[lane], strict=True):
                rows = _rows(job, x, block)
                inputs = rows.read(x)
                outputs = branch.forward(inputs, buffers)
                if job.adds:
                    rows.add(out, x, outputs.view_as(inputs), rows.scale)
                else:
                    out[block] = outputs.view(-1, *out.shape[1:])

        lanes.run(run_lane, len(cut))
        return list(chain(*held))

    def backward(
        self,
        job: Job,
        weights: Weights,
        held: Held,
        d_out: Tensor,
        d_x: Tensor | None,
        wanted: tuple[bool, ...],
    ) -> Gradients:
        source: Any = held
        stream = d_out if d_x is None else d_x
        # The blocks are those of forward, though the number of threads may have changed since.
        rows_in_sample = _rows_in_sample(job, weights, stream)
        edges = [0, *accumulate(len(normed) // rows_in_sample for normed, *_ in source)]
        blocks = [slice(*pair) for pair in pairwise(edges)]
        ways = min(len(blocks), lanes.count(edges[-1], rows_in_sample))
        shares = _split(slice(0, len(blocks)), ways)

        def run_lane(lane: int) -> dict[str, Tensor]:
            branch = _Branch(job, weights)
            sums = _Sums(wanted, branch.exact)
            for block, kept in zip(blocks[shares[lane]], source[shares[lane]], strict=True):
                rows = _rows(job, stream, block)
                taken = rows.read(d_out) if job.adds else d_out[block]
                d_rows = taken if rows.scale is None else taken * rows.scale
                d_normed = branch.backward(
                    d_rows.flatten(0, 1).to(job.dtype), kept, sums, d_x is not None
                )
                if d_x is not None and job.adds:
                    rows.add(d_x, d_out, d_normed.view_as(taken), kept[1].view(*taken.shape[:2], 1))
                elif d_x is not None:
                    rows.write(d_x, d_normed.mul_(kept[1]).view(len(taken), -1, d_x.shape[2]))
            if isinstance(branch.mixer, Attention):
                for name, gradient in branch.mixer.gradients().items():
                    sums.add(name, gradient)
            return sums.totals

        totals, *others = lanes.run(run_lane, ways)

        def add_up(lane: int) -> None:
            for other in others:
                for name, part in other.items():
                    totals[name].tensor_split(ways)[lane].add_(part.tensor_split(ways)[lane])

        if others:
            lanes.run(add_up, ways)
        return [totals.get(name) for name in Weights._fields]
