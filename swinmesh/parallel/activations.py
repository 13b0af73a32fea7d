"""How activations are sharded in a tp group, and redistributed between stages of other modes."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from swinmesh.parallel import window_parallel
from swinmesh.parallel.layout import bands
from swinmesh.parallel.settings import Mode
from swinmesh.parallel.tensor_parallel import scale_gradient, sum_gradient
from swinmesh.parallel.transfer import Part, Parts, Transfer
from swinmesh.parallel.window_parallel import FILLER, Exchange, Rows, Shifted
from swinmesh.swin import geometry
from swinmesh.swin.drop_path import Keep
from swinmesh.swin.geometry import StageGeometry, Tiling
from swinmesh.swin.split import Halo, Network, Split, geometry_arguments, may_cache


def _scaled(rows: Rows, factor: int, limit: int) -> Rows:
    return tuple(range(min(factor * r.start, limit), min(factor * r.stop, limit)) for r in rows)


class _Stage(NamedTuple):
    where: StageGeometry
    crossing: Shifted | None = None
    bands: Rows | None = None
    """None unless the stage is on `windows`, as are the next two."""
    merging: Rows | None = None
    """The bands that enter the merge, realigned so that no pair of merged rows spans two ranks."""
    merged: Rows | None = None


def _stages(
    tilings: tuple[Tiling, ...], modes: tuple[Mode, ...], ranks: int, rank: int
) -> list[_Stage]:
    stages = []
    for index, (tiling, mode) in enumerate(zip(tilings, modes, strict=True)):
        merges = index + 1 < len(tilings)
        if mode != "windows":
            stages.append(_Stage(geometry.of_stage(tiling, merges=merges)))
            continue
        own, merging, merged = bands(tiling.grid[0], tiling.window[0], ranks), None, None
        if merges:
            after = tilings[index + 1]
            merged = tuple(range(-(-rows.start // 2), -(-rows.stop // 2)) for rows in own)
            if modes[index + 1] == "windows":
                merged = bands(after.grid[0], after.window[0], ranks)
            merging = _scaled(merged, 2, tiling.grid[0])
        where = window_parallel.band(tiling, ranks, rank, merging[rank] if merging else None)
        stages.append(_Stage(*where, own, merging, merged))
    return stages


# Tensors made in inference mode could not be used by a later training step.
_cached = lru_cache(maxsize=16)(torch.inference_mode(False)(_stages))


class GroupSplit(Split):
    """Each rank brings `counts[rank]` images, and gets the logits and the maps of those.

    A rank whose part of a tensor is empty holds filler: one image or one row, of zeros. So all
    ranks run the same layers. Filler is never sent, and has no gradient.

    Inside the stages on `heads`, gradients are divided by `copies`.
    """

    def __init__(
        self,
        model: Network,
        images: Tensor,
        keep: Keep | None,
        modes: tuple[Mode, ...],
        counts: tuple[int, ...],
        group: ProcessGroup,
        *,
        embeds_bands: bool,
        copies: int,
    ) -> None:
        tilings = geometry.tilings(*geometry_arguments(model, images))
        self._modes, self._copies = modes, copies
        self._group, self._rank = group, group.rank()
        self._grids, self._patch = [tiling.grid for tiling in tilings], model.settings.patch
        self._images = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self._all = range(sum(counts))
        build = _cached if may_cache(images) else _stages
        self._stages = build(tilings, self._modes, len(counts), self._rank)
        self._last = len(model.stages) - 1
        super().__init__([stage.where for stage in self._stages], len(images), keep)
        self.grid = self._grids[0]
        self._embedded = self._stages[0].bands if embeds_bands else None
        if self._embedded:
            own = self._embedded[self._rank] or FILLER
            self.rows = own.start, own.stop

    def batch(self, stage: int) -> int:
        return self._count if self._modes[stage] == "batch" else len(self._all)

    def halo(self, stage: int) -> Halo | None:
        crossing = self._stages[stage].crossing
        return Exchange(crossing, len(self._all), self._group) if crossing else None

    def pixels(self, images: Tensor) -> Tensor:
        if not self._embedded:
            return images
        rows = self.grid[0]
        # [B, rows of patches, bands, patch, W]
        strips = images[:, :, : rows * self._patch].unflatten(2, (rows, -1)).movedim(2, 1)
        return self.patches(strips).movedim(1, 2).flatten(2, 3)

    def patches(self, values: Tensor) -> Tensor:
        if not self._embedded:
            return values
        return self._move(values, self._parts("batch", self.grid[0]), self._banded(self._embedded))

    def enter(self, stage: int, x: Tensor) -> Tensor:
        before, rows = "batch", self._embedded
        if stage:
            before, rows = self._modes[stage - 1], self._stages[stage - 1].merged
        source = self._banded(rows) if rows else self._parts(before, self._grids[stage][0])
        was_on_heads, is_on_heads = before == "heads", self._modes[stage] == "heads"
        if was_on_heads and not is_on_heads:
            x = scale_gradient(x, 1 / self._copies)
        elif is_on_heads and not was_on_heads:
            x = scale_gradient(x, self._copies)
        return self._move_tokens(stage, x, source, self._inside(stage))

    def before_merge(self, stage: int, x: Tensor) -> Tensor:
        rows = self._stages[stage].merging
        return self._move_tokens(stage, x, self._inside(stage), self._banded(rows)) if rows else x

    def to_map(self, stage: int, x: Tensor) -> Tensor:
        if self._modes[stage] == "heads":
            x = scale_gradient(x, 1 / self._copies)
        rows, columns = self._grids[stage]
        x = x.unflatten(1, (-1, columns))
        return self._move(x, self._inside(stage), self._parts("batch", rows))

    def classify(self, head: nn.Module, x: Tensor) -> Tensor:
        """This rank's logits. On every layout, its head gradient covers only its own images."""
        pooled, own = x.mean(1), self._images[self._rank]
        if self._modes[self._last] == "heads":
            pooled = scale_gradient(pooled, 1 / self._copies)
            logits = head(sum_gradient(pooled, self._group, pooled.dtype))
            # A copy, because FSDP registers hooks on the output and warns about a view.
            return _filled(logits[own.start : own.stop]).clone()
        if every := self._stages[self._last].bands:
            # Each band's contribution to the mean is sent as one row.
            term = pooled[:, None] * (len(every[self._rank]) / self._grids[self._last][0])
            terms = self._banded(tuple(range(rank, rank + 1) for rank in range(len(every))))
            pooled = self._move(term, terms, self._parts("batch", len(every))).sum(1)
        return head(pooled)

    def _banded(self, rows: Rows) -> Parts:
        return tuple(Part(self._all, each) for each in rows)

    def _parts(self, mode: str, rows: int) -> Parts:
        """Each rank's part when it holds whole maps, on `batch` or `heads`."""
        return tuple(
            Part(own if mode == "batch" else self._all, range(rows)) for own in self._images
        )

    def _inside(self, stage: int) -> Parts:
        rows = self._stages[stage].bands
        return (
            self._banded(rows) if rows else self._parts(self._modes[stage], self._grids[stage][0])
        )

    def _move_tokens(self, stage: int, x: Tensor, source: Parts, target: Parts) -> Tensor:
        if source == target:
            return x
        return self._move(x.unflatten(1, (-1, self._grids[stage][1])), source, target).flatten(1, 2)

    def _move(self, x: Tensor, source: Parts, target: Parts) -> Tensor:
        """Redistribute [images, rows, ...]. Filler is dropped before it, and added after it."""
        if source == target:
            return x
        images, rows = source[self._rank].shape
        return _filled(Transfer(x[:images, :rows], source, target, self._group).wait())


def _filled(x: Tensor) -> Tensor:
    """Pad an empty tensor with one image or one row of zeros."""
    for axis in (0, 1):
        if not x.shape[axis]:
            x = torch.cat([x, x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
    return x
