"""Checking and timing every fused candidate for a model, as `doctor` and `bench` show them."""

from collections.abc import Iterator
from typing import Any

import torch

from swinmesh.engine.precision import Precision
from swinmesh.swin import geometry
from swinmesh.swin.attention import resolve
from swinmesh.swin.factory import create_model
from swinmesh.swin.fused.choice import Chooser, Site
from swinmesh.swin.fused.verdicts import Verdict, measure
from swinmesh.swin.geometry import Size
from swinmesh.swin.settings import ModelSettings, Recompute


def survey(
    settings: ModelSettings,
    image_size: Size,
    batch: int,
    precision: Precision,
    recompute: Recompute,
    *,
    compiled: bool,
) -> Iterator[tuple[str, Verdict]]:
    """Each stage's branches by name, measured now for training. The cache is left alone."""
    with torch.device("meta"):
        model = create_model(settings, 1, image_size, kernels="auto", weights=None)
    device, grids = precision.device, tuple(settings.grids(image_size))
    where = geometry.cached(grids, model.windows, device, resolve(settings.attention, device))
    with precision.autocast():
        images = torch.empty(0, dtype=precision.dtype, device=device)
        chooser = Chooser(model.settings, images, recompute, compiled, plain=False)
    stages: Any = model.stages
    for index, (stage, place) in enumerate(zip(stages, where.stages, strict=True)):
        site, block = Site(index, place, grids[index], batch), stage.blocks[0]
        branches: Any = {"attention": block.attn, "mlp": block.mlp, "merge": stage.merge}
        for kind, branch in branches.items():
            if branch is not None:
                case = chooser.case(kind, branch, site)
                yield f"stage {index + 1} {kind}", measure(case, place, site.grid, device)
