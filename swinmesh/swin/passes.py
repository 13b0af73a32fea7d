"""The host's work before one pass: its geometry, its kept samples, and each branch's form."""

import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from swinmesh.runtime.errors import UserError
from swinmesh.swin import drop_path, stock
from swinmesh.swin.calls import is_compiled, runs_compiled
from swinmesh.swin.drop_path import Keep, Kept, Planned
from swinmesh.swin.fused.choice import Chooser, Group, Site, can_fuse
from swinmesh.swin.fused.interface import Backend, Form
from swinmesh.swin.geometry import StageGeometry, Windows
from swinmesh.swin.settings import Recompute
from swinmesh.swin.split import Halo, Network, Split, is_exported, whole


class BlockPlan(NamedTuple):
    """A block's arguments, with an entry in `kept` and `forms` for each of its two branches."""

    windows: Windows | Halo
    kept: list[Kept]
    forms: list[Form]

    @property
    def eager(self) -> bool:
        """Whether the block must run as if it were not compiled."""
        fused = any(form.backend is not None for form in self.forms)
        return fused or isinstance(self.windows, Halo)


class StagePlan(NamedTuple):
    split: Split
    number: int
    kept: list[Kept]
    backends: list[Backend | None]
    """For each branch and then the merge, unless it turns out to be hooked."""
    recompute: Recompute
    batches: list[int]
    """The batch sizes that the stage's drop-path masks are for."""
    maps: list[Tensor] | None = None
    """If given, the stage adds its feature map to it."""

    @property
    def where(self) -> StageGeometry:
        return self.split.stages[self.number]

    def route(self, stage: Any, x: Tensor) -> tuple[list[BlockPlan], Form]:
        """Each block's arguments and the merge's form, for the hooks that are there now."""
        for batch in self.batches:
            if batch != len(x):
                raise UserError(f"keep has a mask of {batch} samples for a batch of {len(x)}.")
        forms = [Form(None, self.recompute)] * len(self.backends)
        if any(backend is not None for backend in self.backends):
            forms = self._forms(stage)
        blocks, shifted = [], self.split.halo(self.number) or self.where.shifted
        for index, block in enumerate(stage.blocks):
            both = slice(2 * index, 2 * index + 2)
            windows, kept = self.where.plain, self.kept[both]
            if forms[both.start].backend is None and runs_compiled(block):
                windows, kept = self.where.unmoved, list(map(drop_path.of_any_count, kept))
            blocks.append(BlockPlan(shifted if index % 2 else windows, kept, forms[both]))
        return blocks, forms[-1]

    def _forms(self, stage: Any) -> list[Form]:
        backends = list(self.backends)
        # For each operator, whether a hook or a feature map may also read its input.
        exposed = [True]
        for index, block in enumerate(stage.blocks):
            both = slice(2 * index, 2 * index + 2)
            for place, name in enumerate(("attn", "mlp"), both.start):
                if backends[place] and stock.hooked_inside(getattr(block, name)):
                    backends[place] = None
            if None in backends[both] and is_compiled(block):
                backends[both] = [None, None]  # A block is compiled whole.
            hooked = stock.hooked(block)
            exposed[-1] |= hooked
            exposed += [False, hooked]
        exposed[-1] |= self.maps is not None
        if backends[-1] and stock.hooked_inside(stage.merge):
            backends[-1] = None
        # Between two fused operators, the stream and its gradient may be overwritten.
        private = [
            not seen and backends[border - 1] is not None and backends[border] is not None
            for border, seen in enumerate(exposed)
        ] + [False]
        return [Form(b, self.recompute, private[i], private[i + 1]) for i, b in enumerate(backends)]


class Plan(NamedTuple):
    split: Split
    embedding: tuple[Any, ...]
    """The embedding's arguments after the images."""
    stages: list[StagePlan]


def prepare(model: Network, images: Tensor, keep: Keep | None) -> Plan:
    bands = model.settings.in_chans
    if images.ndim != 4 or images.shape[1] != bands or not images.is_floating_point():
        raise UserError(
            f"The model takes normalised float images shaped [batch, {bands}, height, width], "
            f"not {images.dtype} of shape {list(images.shape)}."
        )
    if torch.compiler.is_dynamo_compiling() and keep is None and model.splitter is whole:
        return _in_graph(model, images)
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:
        from swinmesh.swin.dynamo import untraced

        return untraced(_on_host, model, images, keep, traced)
    return _on_host(model, images, keep, traced)


def _in_graph(model: Network, images: Tensor) -> Plan:
    """A plan that `torch.compile` can trace, so that the whole model is one graph."""
    split, rates = whole(model, images), model.drop_rates
    kept = drop_path.traced(rates, images) if model.training else [Kept()] * len(rates)
    stages, depths = [], model.settings.depths
    for index in range(len(model.stages)):
        own = kept[2 * sum(depths[:index]) : 2 * sum(depths[: index + 1])]
        stages.append(StagePlan(split, index, own, [None] * (len(own) + 1), _recompute(model), []))
    return Plan(split, (split.grid,), stages)


def _recompute(model: Network) -> Recompute:
    trains = model.training and torch.is_grad_enabled() and not is_exported()
    return model.recompute if trains else "none"


def _on_host(model: Network, images: Tensor, keep: Keep | None, traced: bool) -> Plan:
    """`traced` says that a tracer records this pass, which then takes the plain form."""
    settings, rates = model.settings, model.drop_rates
    exported, split = is_exported(), model.splitter(model, images)
    keep = split.keep if keep is None else keep
    compiled = is_compiled(model.embed) and not exported
    draws = keep is None and model.training and rates.any()
    if draws and not exported:
        chances = torch.rand(len(rates), len(images), dtype=torch.float64, device="cpu")
        keep = list(np.greater_equal(chances.numpy(), rates[:, None]))
    masks: list[NDArray[np.bool]] = []
    if keep is None:
        kept = drop_path.traced(rates, images) if draws else [Kept()] * len(rates)
    elif isinstance(keep, Planned):
        kept = list(keep)
    else:
        masks, skip = _masks(keep, len(rates)), settings.drop_mode == "skip"
        kept = drop_path.plan(masks, rates, images, skip=skip, compiled=compiled or traced)
    sizes = [len(mask) if k.scale is not None else None for mask, k in zip(masks, kept)]  # noqa: B905

    recompute = _recompute(model)
    fuses = not traced and settings.kernels != "plain" and can_fuse(images)
    stages, asked, all_kept, all_sizes = [], {}, iter(kept), iter(sizes)
    # A backbone may lack the last stages.
    for index, (stage, place) in enumerate(zip(model.stages, split.stages, strict=False)):
        count = 2 * settings.depths[index]
        batches = [size for size in islice(all_sizes, count) if size is not None]
        if fuses and stock.has_stock_forward(stage):
            batch = batches[0] if batches else split.batch(index)
            asked[index] = Site(index, place, batch, kept_share(model, index)), _groups(stage)
        kept = list(islice(all_kept, count))
        stages.append(StagePlan(split, index, kept, [None] * (count + 1), recompute, batches))
    if fuses:
        chosen = Chooser(settings, images, recompute).choose(list(asked.values()))
        for index, backends in zip(asked, chosen, strict=True):
            stages[index] = stages[index]._replace(backends=backends)
    fused = fuses and _is_patch_product(model.embed)
    # An embedding of the user's gets the grid alone.
    options = (fused, split.rows) if split.rows else (True,) if fused else ()
    return Plan(split, (split.grid, *options), stages)


def _masks(keep: Sequence[ArrayLike], branches: int) -> list[NDArray[np.bool]]:
    masks = [np.asarray(row, dtype=bool) for row in keep]
    if len(masks) != branches or any(mask.ndim != 1 for mask in masks):
        raise UserError(
            f"keep needs one mask over the batch for each of the {branches} branches, "
            f"not {len(masks)} of shapes {sorted({mask.shape for mask in masks})}."
        )
    return masks


def _is_patch_product(embed: Any) -> bool:
    """Whether the embedding is a stock convolution over square patches that do not overlap."""
    proj = embed.proj if stock.has_stock_forward(embed) else None
    return (
        isinstance(proj, nn.Conv2d)
        and stock.unedited(proj)
        and not stock.hooked(proj)
        and proj.stride == proj.kernel_size == proj.kernel_size[::-1]
        and (proj.padding, proj.dilation, proj.groups) == ((0, 0), (1, 1), 1)
    )


def kept_share(model: Network, stage: int) -> float:
    """The share of a batch that the stage's attention and MLP branches compute, on average."""
    if not model.training or model.settings.drop_mode != "skip":
        return 1.0
    depths = model.settings.depths
    rates = model.drop_rates[2 * sum(depths[:stage]) : 2 * sum(depths[: stage + 1])].tolist()
    return 1 - sum(rates) / len(rates)


def groups(block: Any, compiled: bool) -> list[Group]:
    """A block's branches, grouped as they take their form: a block is compiled whole."""
    if compiled:
        return [{"attention": block.attn, "mlp": block.mlp}]
    return [{"attention": block.attn}, {"mlp": block.mlp}]


def _groups(stage: Any) -> list[Group]:
    """Hooks play no part here: they may be on one rank only, and ranks choose together."""
    found: list[Group] = []
    for block in stage.blocks:
        stock_block = stock.has_stock_forward(block)
        found += (
            groups(block, is_compiled(block)) if stock_block else [{"attention": None, "mlp": None}]
        )
    return [*found, {"merge": stage.merge}]
