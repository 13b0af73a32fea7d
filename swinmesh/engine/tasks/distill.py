"""Learning from a teacher's outputs beside the labels (Hinton et al., 2015)."""

import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.engine.tasks.base import Run
from swinmesh.engine.tasks.classify import Classify
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.heartbeat import Wait
from swinmesh.runtime.text import shell
from swinmesh.swin.edits import digest
from swinmesh.swin.settings import as_size
from swinmesh.swin.weights import fidelity
from swinmesh.swin.weights.class_names import Classes, classes_of, imagenet, sorted_names
from swinmesh.swin.weights.create import rebuild
from swinmesh.swin.weights.metadata import usual
from swinmesh.swin.weights.shapes import measure
from swinmesh.swin.weights.sources import open_weights

log = logging.getLogger(__name__)

ClassOrder = Literal["text", "natural"] | Sequence[str | int] | None
_FRAMING = ("data.crop_pct", "data.crop_mode", "data.interpolation")
"""The student's keys settle these, as the teacher gets its crops."""


class Distill(Classify):
    """(1 - alpha) x cross-entropy + alpha x a distillation loss. The teacher sees the same images.

    The `soft` loss is the KL divergence at `temperature`, times the temperature squared. The `hard`
    one is the cross-entropy with the teacher's top-1 class. `class_order` says which class each
    of the teacher's outputs is, if its weights do not.
    """

    def __init__(
        self,
        teacher: str | os.PathLike[str] | nn.Module | None = None,
        mode: Literal["soft", "hard"] = "soft",
        alpha: float = 0.5,
        temperature: float = 1.0,
        class_weights: Literal["balanced"] | Sequence[float] | None = None,
        class_order: ClassOrder = None,
    ) -> None:
        super().__init__(class_weights)
        if teacher is None:
            raise UserError(
                "task.teacher is not set. Give it a run directory, a checkpoint, a Swin's weights, "
                "or a timm name such as timm/resnet18.a1_in1k."
            )
        if mode not in ("soft", "hard"):
            raise UserError(f"task.mode is soft or hard, not {mode!r}.")
        if not 0 <= alpha <= 1:
            raise UserError(f"task.alpha is the teacher's share, from 0 to 1, not {alpha}.")
        if not temperature > 0:
            raise UserError(f"task.temperature must be above 0, not {temperature}.")
        if mode == "hard" and temperature != 1:
            raise UserError("task.temperature has no effect with task.mode=hard. Leave it out.")
        if class_order not in (None, "text", "natural") and not isinstance(
            class_order, list | tuple
        ):
            raise UserError(f"task.class_order is text, natural or a list, not {class_order!r}.")
        if class_order is not None and isinstance(teacher, nn.Module):
            raise UserError("A module's outputs are in the data's order. Leave out class_order.")
        self.class_order = class_order
        self.teacher = teacher if isinstance(teacher, nn.Module) else os.fspath(teacher)
        self.mode, self.alpha, self.temperature = mode, alpha, temperature

    def setup(self, run: Run) -> None:
        super().setup(run)
        self._teacher = Teacher(self.teacher, run, self.class_order)
        self.fingerprint = self._teacher.digest

    def loss(self, logits: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        teacher_logits = self._teacher(images).to(logits.dtype)
        if self.mode == "hard":
            # The last term passes on a teacher's NaN, which argmax would hide.
            gap = F.cross_entropy(
                logits, teacher_logits.argmax(1), reduction="none"
            ) + 0 * teacher_logits.sum(1)
        else:
            ours, theirs = ((x / self.temperature).log_softmax(1) for x in (logits, teacher_logits))
            gap = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
            gap = gap * self.temperature**2
        return (1 - self.alpha) * super().loss(logits, targets, images) + self.alpha * gap


class _Loaded(NamedTuple):
    module: nn.Module
    classes: Classes | None
    size: tuple[int, int] | None
    mean: Sequence[float]
    std: Sequence[float]
    has_bands: bool = False


class Teacher:
    """Replicated on every rank. A teacher given as a module gets the student's images unchanged."""

    def __init__(self, source: str | nn.Module, run: Run, order: ClassOrder = None) -> None:
        if isinstance(source, nn.Module):
            found = _Loaded(copy.deepcopy(source), None, None, run.mean, run.std, run.has_bands)
        else:
            found = _from_timm(source) if _is_timm(source) else _from_swin(source)
        if (len(found.mean), found.has_bands) != (len(run.mean), run.has_bands):
            raise UserError(
                f"task.teacher={source} takes {_input_of(found)}, and this run has "
                f"{_input_of(run)}. Fine-tune the teacher on this data first."
            )
        self._keeps_zeros = run.has_bands
        device, dtype = run.precision.device, run.precision.dtype
        self.digest = digest(found.module.state_dict())
        self._module = found.module.to(device, dtype).eval().requires_grad_(False)
        self._size, self._classes, self._precision = found.size, len(run.classes), run.precision

        colours = torch.tensor([run.mean, run.std, found.mean, found.std], dtype=torch.float64)
        mean, std, its_mean, its_std = colours[..., None, None]
        self._scale = (std / its_std).to(device, dtype)
        self._shift = ((mean - its_mean) / its_std).to(device, dtype)
        rows = _rows(str(source), found.classes, run.classes, order) if found.classes else None
        self._rows = None if rows is None else torch.tensor(rows, device=device)
        if found.size:
            log.info(
                f"Teacher: {source}, on images resized to {found.size[0]} x {found.size[1]} px"
            )

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The logits of the run's classes."""
        if self._size and self._size != images.shape[2:]:
            images = F.interpolate(images, self._size, mode="bicubic", antialias=True)
        shift = self._shift * (images != 0) if self._keeps_zeros else self._shift
        with self._precision.autocast():
            logits = self._module(images * self._scale + shift)
        if self._rows is not None:
            logits = logits[:, self._rows]
        if logits.shape != (len(images), self._classes):
            raise UserError(
                f"The teacher gives {list(logits.shape)} for {len(images)} images, and the data "
                f"has {self._classes} classes."
            )
        return logits


def _input_of(taker: _Loaded | Run) -> str:
    return f"{len(taker.mean)} bands at full depth" if taker.has_bands else "8-bit RGB"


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
    if weights.metadata.problem not in (None, "classify", "multilabel"):
        raise UserError(f"task.teacher={source} is no classifier, so its outputs are not logits.")
    settings = measure(weights)
    stated = usual(weights.naming, settings) | weights.metadata.preprocessing
    size = as_size(stated["image_size"])
    try:
        classes = classes_of(weights)
        fidelity.check_keys(weights, _FRAMING)
        module = rebuild(weights, settings, size, double=True)
    except UserError as error:
        command = shell("swinmesh", "export", f"checkpoint={source}", "out=teacher.safetensors")
        raise UserError(
            f"{error}\nThis is task.teacher, and the run's keys describe the student. Add any keys "
            f"for the teacher to `{command}`, and use that file."
        ) from None
    has_bands = stated.get("read_as") == "bands" or settings.in_chans != 3
    return _Loaded(module, classes, size, stated["mean"], stated["std"], has_bands)


def _rows(name: str, held: Classes, wanted: Sequence[str], order: ClassOrder) -> list[int]:
    """The teacher's output for each class of the data."""
    places = held.rows()
    if order is None and places.keys() >= set(wanted) and held.match_by_name(wanted):
        return [places[label] for label in wanted]
    if order is None and not held.match_by_position(wanted):
        unknown = [label for label in wanted if label not in places] or wanted
        raise UserError(
            f"task.teacher={name} knows {len(held.names)} classes ({first_few(held.names, 3)}), "
            f"and the data has {len(wanted)} ({first_few(unknown, 3)}). Fine-tune the teacher on "
            "this data first, or list the data's name for each of its outputs in task.class_order."
        )
    if order is None:
        _check_one_order(name, wanted, held.nameless)
    names = sorted_names(wanted, order or "text") if isinstance(order, str | None) else order
    places = {str(label): row for row, label in enumerate(names)}
    if len(names) != len(held.names) or not places.keys() >= set(wanted):
        raise UserError(
            f"task.class_order must name the {len(held.names)} outputs of {name}, among them each "
            f"class of the data ({first_few(wanted, 3)}), not {first_few(names)}."
        )
    log.info(f"Taking the outputs of {name} to be, in order: {first_few(names)}.")
    return [places[label] for label in wanted]


def _check_one_order(name: str, wanted: Sequence[str], nameless: bool) -> None:
    """A head without names has the classes in sorted order, if every library sorts them alike."""
    text, natural = sorted_names(wanted, "text"), sorted_names(wanted, "natural")
    if not (nameless and text == natural == list(wanted)):
        raise UserError(
            f"task.teacher={name} does not have the data's class names, so the order of its "
            "outputs is unknown. Set task.class_order=text if it is that of torchvision's "
            f"ImageFolder ({first_few(text, 3)}), task.class_order=natural if timm's "
            f"({first_few(natural, 3)}), or list the data's name for each output there."
        )
