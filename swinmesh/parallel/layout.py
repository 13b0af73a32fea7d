"""How ranks divide a model and a batch. Plain arithmetic, which needs no process group."""

import logging
from dataclasses import dataclass
from typing import Self

from swinmesh.errors import UserError
from swinmesh.parallel.settings import Mode, ParallelSettings
from swinmesh.swin.settings import ModelSettings

log = logging.getLogger(__name__)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _auto(model: ModelSettings, image_size: tuple[int, int], tp: int) -> tuple[Mode, ...]:
    """`heads` wherever heads divide and the weights outweigh the traffic of a pair of images.

    A block has 12 C^2 weights, and on `heads` it reduces 4 x tokens x C values for each image.
    """
    modes: list[Mode] = []
    for stage, (rows, columns) in enumerate(model.grids(image_size)):
        width = model.width << stage
        pays = 12 * width**2 >= 2 * (4 * rows * columns * width)
        modes.append("heads" if pays and model.heads[stage] % tp == 0 else "batch")
    return tuple(modes)


@dataclass(frozen=True)
class Layout:
    """A (dp, tp) mesh, on which rank = dp index x tp + tp index."""

    dp: int
    tp: int
    fsdp: bool
    stages: tuple[Mode, ...]

    @classmethod
    def choose(
        cls, settings: ParallelSettings, model: ModelSettings, size: tuple[int, int], ranks: int
    ) -> Self:
        """The layout that `settings` asks for on `ranks` ranks, for images of `size`."""
        tp, stages = settings.tp, settings.stages
        if ranks % tp:
            raise UserError(
                f"parallel.tp={tp} does not divide the number of ranks, {ranks}. Use parallel.tp="
                f"{' or '.join(map(str, _divisors(ranks)))}, or start a multiple of {tp} ranks "
                f"(nproc={tp}; for plan, world_size={tp})."
            )
        auto = _auto(model, size, tp)
        would_work = f"parallel.stages=auto gives [{','.join(auto)}]"
        if stages == "auto":
            stages = auto
        if len(stages) != len(model.depths):
            raise UserError(
                f"parallel.stages has {len(stages)} entries, and model={model.name} has "
                f"{len(model.depths)} stages. {would_work}."
            )
        split = [heads for heads, mode in zip(model.heads, stages, strict=True) if mode == "heads"]
        for stage, (heads, mode) in enumerate(zip(model.heads, stages, strict=True)):
            if mode == "heads" and heads % tp:
                fitting = [n for n in _divisors(ranks) if all(h % n == 0 for h in split)]
                raise UserError(
                    f"parallel.stages puts stage {stage + 1} on heads, but parallel.tp={tp} does "
                    f"not divide its {heads} heads. At this tp, {would_work}; these stages would "
                    f"work with parallel.tp={' or '.join(map(str, fitting))}."
                )
        if tp == 1:
            stages = tuple("batch" for _ in stages)
        elif not split:
            log.warning(
                f"No stage is on heads, so parallel.tp={tp} splits no weights. "
                f"The stages have {list(model.heads)} heads."
            )
        return cls(ranks // tp, tp, settings.dp_mode == "fsdp" and ranks > tp, stages)

    @property
    def sharded(self) -> bool:
        """Whether a forward pass needs other ranks."""
        return self.fsdp or self.tp > 1

    def shares(self, batch: int, rank: int, *, pairs: bool) -> list[range]:
        """The positions of the global batch that each rank of this rank's tp group loads."""
        unit = 2 if pairs else 1
        step, least = self.dp * unit, self.dp * self.tp * unit
        if batch % step or batch < least:
            below = batch // step * step
            near = sorted({max(least, below), max(least, below + step)})
            if batch % self.dp:
                cause = f"does not divide among {self.dp} data ranks"
            elif batch % step:
                cause = f"gives a rank an odd share, {batch // self.dp}, which mixup cannot pair"
            else:
                cause = f"leaves some of the {self.dp * self.tp} ranks without images"
            other = ", or set mixup.enabled=false" if pairs and batch % self.dp == 0 else ""
            use = f"a multiple of {step}, such as {' or '.join(map(str, near))}"
            if step == 1:
                use = f"{least} or more"
            elif batch < least > step:
                use = f"{least}, or a larger multiple of {step}"
            raise UserError(f"train.batch_size={batch} {cause}. Use {use}{other}.")
        start, units = rank // self.tp * batch // self.dp, batch // step
        edges = [start + unit * (units * index // self.tp) for index in range(self.tp + 1)]
        return [range(edges[index], edges[index + 1]) for index in range(self.tp)]

    def pass_size(self, batch: int, micro_batch: int | None) -> int:
        """The most images that one rank brings to a forward pass."""
        if micro_batch is None:
            return batch
        if micro_batch < self.tp:
            raise UserError(
                f"train.micro_batch_size={micro_batch} cannot be split among the {self.tp} ranks "
                f"of a tp group. Use {self.tp} or more."
            )
        return micro_batch // self.tp

    def __str__(self) -> str:
        data = f"{'fsdp' if self.fsdp else 'dp'} {self.dp}"
        return data if self.tp == 1 else f"{data} x tp {self.tp} [{','.join(self.stages)}]"
