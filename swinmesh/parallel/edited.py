"""Which layouts a model that a user has changed can take."""

import logging
from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from swinmesh.errors import UserError, first_few
from swinmesh.parallel.layout import Layout
from swinmesh.swin import edits
from swinmesh.swin.model import Swin

log = logging.getLogger(__name__)

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def fit_layout(module: nn.Module, layout: Layout, *, auto: bool) -> Layout:
    """The layout for `module`. With `auto`, stages that cannot be split by head go on batch."""
    if not layout.sharded:
        return layout
    _check_parameters(module, layout)
    (_, swin), changed = edits.find_swin(module), edits.edits_of(module)
    stages = list(layout.stages)
    for index in (index for index, mode in enumerate(stages) if mode == "heads"):
        blocks = f"stages.{index}.blocks."
        inside = {name: what for name, what in changed.items() if f"{name}.".startswith(blocks)}
        if unsplit := {n: what for n, what in inside.items() if not _is_elementwise(swin, n, what)}:
            why = f"Stage {index + 1} cannot be split by head: {edits.in_words(unsplit)}."
            if not auto:
                raise UserError(f"{why} Put it on batch in parallel.stages, or leave that on auto.")
            log.warning(f"{why} It is on batch, which splits no weights over tp.")
            stages[index] = "batch"
    return replace(layout, stages=tuple(stages))


def _is_elementwise(swin: Swin, name: str, what: str) -> bool:
    """Whether a layer is an activation that gives the same on a part of the channels."""
    if not name.endswith(".mlp.act") or what == edits.REMOVED:
        return False
    act = swin.get_submodule(name)
    if [*act.parameters(), *act.buffers()]:
        return False
    x = torch.linspace(-3, 3, 48, device="cpu").view(2, 3, 8)
    try:
        parts = torch.cat([act(part.clone()) for part in x.chunk(2, -1)], -1)
        return torch.allclose(parts, act(x.clone()), atol=1e-5)
    except (RuntimeError, ValueError):  # It needs its own number of channels.
        return False


def _check_parameters(module: nn.Module, layout: Layout) -> None:
    named = dict(module.named_parameters(remove_duplicate=False))
    uses = Counter(named.values())
    if tied := [name for name, weight in named.items() if uses[weight] > 1]:
        raise UserError(f"The layout {layout} cannot shard tied parameters: {first_few(tied)}.")
    if layout.fsdp and (scalars := [name for name, weight in named.items() if not weight.ndim]):
        raise UserError(
            f"FSDP cannot shard a parameter without dimensions: {first_few(scalars)}. Give it the "
            "shape [1], or set parallel.dp_mode=ddp."
        )


def check_whole_batches(module: nn.Module) -> None:
    """For a run whose batch is divided, among ranks or into micro-batches."""
    layers = module.named_modules()
    if norms := [
        name for name, layer in layers if isinstance(layer, _BATCH_NORMS) and layer.training
    ]:
        raise UserError(
            f"Batch norm ({first_few(norms, 3)}) would see only a part of each batch, so the "
            "layout would decide the run. Use a layer norm, put it in eval mode, or train on one "
            "rank without train.micro_batch_size."
        )
