"""The host's work before one pass: its geometry, its kept samples, and each branch's form."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from swinmesh.errors import UserError
from swinmesh.swin import drop_path, geometry, stock
from swinmesh.swin.attention import resolve
from swinmesh.swin.compiling import is_compiled
from swinmesh.swin.drop_path import Kept
from swinmesh.swin.fused.choice import Chooser, Site
from swinmesh.swin.fused.interface import Backend, Form
from swinmesh.swin.geometry import Gather, Windows
from swinmesh.swin.settings import Recompute

if TYPE_CHECKING:
    from swinmesh.swin.model import Swin


class BlockPlan(NamedTuple):
    """A block's arguments, with an entry in `kept` and `forms` for each of its two branches."""

    windows: Windows
    kept: list[Kept]
    forms: list[Form]

    @property
    def fused(self) -> bool:
        return any(form.backend is not None for form in self.forms)


class StagePlan(NamedTuple):
    blocks: list[BlockPlan]
    neighbours: Gather | None
    merge: Form
    batches: list[int]
    """The batch sizes that the stage's drop-path masks are for."""

    def check_batch(self, x: Tensor) -> None:
        for batch in self.batches:
            if batch != len(x):
                raise UserError(f"keep has a mask of {batch} samples for a batch of {len(x)}.")


class Plan(NamedTuple):
    patches: Tensor
    fused_patches: bool
    stages: list[StagePlan]


@torch.compiler.disable
def prepare(model: "Swin", images: Tensor, keep: Sequence[ArrayLike] | None, traced: bool) -> Plan:
    """`traced` says that a tracer records this pass, which then takes the plain form."""
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise UserError(
            "The model takes normalised float images shaped [batch, 3, height, width], "
            f"not {images.dtype} of shape {list(images.shape)}."
        )
    settings, rates = model.settings, model.drop_rates
    grids = tuple(settings.grids((int(images.shape[2]), int(images.shape[3]))))
    exported = torch.compiler.is_exporting() or torch.jit.is_tracing()
    # A tracer's stand-in tensors must not get into the cache.
    locate = geometry.cached if type(images) is Tensor and not exported else geometry.build
    where = locate(grids, model.windows, images.device, resolve(settings.attention, images.device))

    compiled = is_compiled(model.embed) and not exported
    draws = keep is None and model.training and rates.any()
    if draws and not exported:
        chances = torch.rand(len(rates), len(images), dtype=torch.float64, device="cpu")
        keep = list(np.greater_equal(chances.numpy(), rates[:, None]))
    masks = [] if keep is None else _masks(keep, len(rates))
    if masks:
        skip = settings.drop_mode == "skip"
        kept = drop_path.plan(masks, rates, images, skip=skip, compiled=compiled)
    else:
        kept = drop_path.traced(rates, images) if draws else [Kept()] * len(rates)
    sizes = [len(mask) if k.scale is not None else None for mask, k in zip(masks, kept)]  # noqa: B905

    trains = model.training and torch.is_grad_enabled() and not exported
    recompute = model.recompute if trains else "none"
    # Transforms such as vmap, too, need operators that they know.
    plain = traced or torch._C._are_functorch_transforms_active() or not len(images)
    chooser = Chooser(settings, images, recompute, compiled, plain=plain)
    stages, all_kept, all_sizes = [], iter(kept), iter(sizes)
    for index, (stage, place) in enumerate(zip(model.stages, where.stages, strict=True)):
        count = 2 * settings.depths[index]
        batches = [size for size in islice(all_sizes, count) if size is not None]
        site = Site(index, place, grids[index], batches[0] if batches else images.shape[0])
        blocks, merge = _plan_stage(stage, site, list(islice(all_kept, count)), chooser, recompute)
        stages.append(StagePlan(blocks, place.merge, merge, batches))
    chooser.announce()
    return Plan(where.patches, chooser.enabled and _is_patch_product(model.embed.proj), stages)


def _masks(keep: Sequence[ArrayLike], branches: int) -> list[NDArray[np.bool]]:
    masks = [np.asarray(row, dtype=bool) for row in keep]
    if len(masks) != branches or any(mask.ndim != 1 for mask in masks):
        raise UserError(
            f"keep needs one mask over the batch for each of the {branches} branches, "
            f"not {len(masks)} of shapes {sorted({mask.shape for mask in masks})}."
        )
    return masks


def _is_patch_product(proj: nn.Module) -> bool:
    """Whether `proj` is a stock convolution over square patches that do not overlap."""
    return (
        isinstance(proj, nn.Conv2d)
        and stock.unedited(proj)
        and not stock.hooked(proj)
        and proj.stride == proj.kernel_size == proj.kernel_size[::-1]
        and (proj.padding, proj.dilation, proj.groups) == ((0, 0), (1, 1), 1)
    )


def _plan_stage(
    stage: Any, site: Site, kept: list[Kept], chooser: Chooser, recompute: Recompute
) -> tuple[list[BlockPlan], Form]:
    known = stock.has_stock_forward(stage)
    backends: list[Backend | None] = []
    # Whether anything but the next branch may see the stream, before each branch and the merge.
    exposed = [True]
    for block in stage.blocks:
        pair: list[Backend | None] = [None, None]
        if known and stock.has_stock_forward(block):
            pair = [chooser("attention", block.attn, site), chooser("mlp", block.mlp, site)]
        if None in pair and is_compiled(block):
            pair = [None, None]  # A block is compiled whole.
        backends += pair
        hooked = stock.hooked(block)
        exposed[-1] |= hooked
        exposed += [False, hooked]
    backends.append(chooser("merge", stage.merge, site) if known and stage.merge else None)

    # Between two fused operators, the stream and its gradient may be overwritten.
    private = [
        not seen and backends[border - 1] is not None and backends[border] is not None
        for border, seen in enumerate(exposed)
    ] + [False]
    forms = [Form(b, recompute, private[i], private[i + 1]) for i, b in enumerate(backends)]
    blocks = []
    for index, block in enumerate(stage.blocks):
        both = slice(2 * index, 2 * index + 2)
        windows, samples = site.where.plain, kept[both]
        if is_compiled(block) and backends[both.start] is None:
            windows, samples = site.where.unmoved, list(map(drop_path.of_any_count, samples))
        blocks.append(BlockPlan(site.where.shifted if index % 2 else windows, samples, forms[both]))
    return blocks, forms[-1]
