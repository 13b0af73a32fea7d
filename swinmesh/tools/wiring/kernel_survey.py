"""Checking and timing every fused candidate for a model, as `doctor` and `bench` show them."""

from collections.abc import Iterator
from typing import Any

import torch

from swinmesh.engine.precision import Precision
from swinmesh.swin import geometry
from swinmesh.swin.attention import resolve
from swinmesh.swin.factory import create_model
from swinmesh.swin.fused.choice import Conditions, Site
from swinmesh.swin.fused.verdicts import Verdict, fastest, measure
from swinmesh.swin.geometry import Size
from swinmesh.swin.passes import groups
from swinmesh.swin.settings import ModelSettings, Recompute


def survey(
    settings: ModelSettings,
    image_size: Size,
    batch: int,
    precision: Precision,
    recompute: Recompute,
    *,
    compiled: bool,
) -> Iterator[tuple[str, Verdict, str]]:
    """Each stage's branches, measured now for training, and the choice. Nothing is cached."""
    with torch.device("meta"):
        model = create_model(settings, 1, image_size, weights=None)
    device, grids = precision.device, tuple(settings.grids(image_size))
    backend, pretrained = (
        resolve(settings.attention, device),
        settings.pretrained_windows(image_size),
    )
    where = geometry.cached(grids, model.windows, device, backend, pretrained)
    conditions = Conditions(precision.dtype, precision.products, recompute, compiled)
    stages: Any = model.stages
    for index, (stage, place) in enumerate(zip(stages, where.stages, strict=True)):
        site, every = Site(index, place, batch), groups(stage.blocks[0], compiled)
        if stage.merge is not None:
            every.append({"merge": stage.merge})
        for branches in every:
            cases = [conditions.case(kind, branch, site) for kind, branch in branches.items()]
            found = [measure(case, place, device) for case in cases]
            for kind, verdict, choice in zip(branches, found, fastest(found), strict=True):
                yield f"stage {index + 1} {kind}", verdict, choice
