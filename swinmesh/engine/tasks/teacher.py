"""A distillation teacher: any classifier, fed the student's images resized and renormalised."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.engine.tasks.classify import Run
from swinmesh.errors import UserError, first_few
from swinmesh.heartbeat import Wait
from swinmesh.swin.edits import digest
from swinmesh.swin.weights.class_names import Classes, classes_of, imagenet
from swinmesh.swin.weights.metadata import usual
from swinmesh.swin.weights.rebuild import rebuild
from swinmesh.swin.weights.shapes import measure
from swinmesh.swin.weights.sources import open_weights

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    module: nn.Module
    classes: Classes | None
    size: tuple[int, int] | None
    mean: Sequence[float]
    std: Sequence[float]


class Teacher:
    """Replicated on every rank. A teacher given as a module gets the student's images unchanged."""

    def __init__(self, source: str | nn.Module, run: Run) -> None:
        if isinstance(source, nn.Module):
            name = "The teacher"
            found = _Loaded(copy.deepcopy(source), None, None, run.mean, run.std)
        else:
            name, found = source, _from_timm(source) if _is_timm(source) else _from_swin(source)
        device, dtype = run.precision.device, run.precision.dtype
        self.digest = digest(found.module.state_dict())
        self._module = found.module.to(device, dtype).eval().requires_grad_(False)
        self._size, self._classes, self._precision = found.size, len(run.classes), run.precision

        colours = torch.tensor([run.mean, run.std, found.mean, found.std], dtype=torch.float64)
        mean, std, its_mean, its_std = colours[..., None, None]
        self._scale = (std / its_std).to(device, dtype)
        self._shift = ((mean - its_mean) / its_std).to(device, dtype)
        rows = _rows(name, found.classes, run.classes) if found.classes else None
        self._rows = None if rows is None else torch.tensor(rows, device=device)
        if found.size:
            log.info(f"Teacher: {name}, on images resized to {found.size[0]} x {found.size[1]} px")

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The logits of the run's classes."""
        if self._size and self._size != images.shape[2:]:
            images = F.interpolate(images, self._size, mode="bicubic", antialias=True)
        with self._precision.autocast():
            logits = self._module(images * self._scale + self._shift)
        if self._rows is not None:
            logits = logits[:, self._rows]
        if logits.shape != (len(images), self._classes):
            raise UserError(
                f"The teacher gives {list(logits.shape)} for {len(images)} images, and the data "
                f"has {self._classes} classes."
            )
        return logits


def _is_timm(name: str) -> bool:
    import timm

    named = name.startswith(("timm/", "hf-hub:", "local-dir:")) or timm.is_model(name)
    return named and not Path(name).expanduser().exists()


def _from_timm(name: str) -> _Loaded:
    import timm

    try:
        with Wait(name, is_progress=True):  # It may be a download.
            module: Any = timm.create_model(
                f"hf-hub:{name}" if name.startswith("timm/") else name, pretrained=True
            )
    except Exception as error:  # Each way of downloading fails with types of its own.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"timm cannot load task.teacher={name} ({cause}). Check the name and the connection."
        ) from None
    config, count = module.pretrained_cfg, module.num_classes
    names = config.get("label_names")
    if names:
        classes = Classes(tuple(map(str, names)), stated=True)
    else:
        classes = Classes(imagenet() if count == 1000 else tuple(map(str, range(count))), False)
    _, height, width = config["input_size"]
    return _Loaded(module, classes, (height, width), config["mean"], config["std"])


def _from_swin(source: str) -> _Loaded:
    weights = open_weights(source)
    settings = measure(weights)
    stated = usual(weights.naming, settings) | weights.metadata.preprocessing
    side = stated["image_size"]
    size = (side, side) if isinstance(side, int) else (side[0], side[1])
    classes = classes_of(weights)
    module = rebuild(weights, settings, size, double=True)
    return _Loaded(module, classes, size, stated["mean"], stated["std"])


def _rows(name: str, held: Classes, wanted: Sequence[str]) -> list[int]:
    """The teacher's output for each class of the data."""
    places = held.rows()
    same_count = len(held.names) == len(wanted)
    # Numeric names are only indices, so they cannot be matched by name.
    numbers = any(all(map(str.isdecimal, names)) for names in (held.names, wanted))
    if places.keys() >= set(wanted) and (same_count or not numbers):
        return [places[label] for label in wanted]
    if same_count and (numbers or not held.stated):
        log.warning(f"Taking the outputs of {name} to be the data's classes, in order.")
        return list(range(len(wanted)))
    unknown = [label for label in wanted if label not in places] or wanted
    raise UserError(
        f"task.teacher={name} knows {len(held.names)} classes ({first_few(held.names, 3)}), and "
        f"the data has {len(wanted)} ({first_few(unknown, 3)}). "
        "Fine-tune the teacher on this data first, or name the classes as it does."
    )
