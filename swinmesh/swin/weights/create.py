"""Building a model: the public `create_model`, and the model that some weights belong to."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, get_args

from torch import nn

from swinmesh.runtime import plugins
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.settings import Plugin
from swinmesh.runtime.text import shell
from swinmesh.swin import edits
from swinmesh.swin.factory import build_model
from swinmesh.swin.features import Indices
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import ModelSettings, Recompute, Size, check_classes, checked, named
from swinmesh.swin.weights import fidelity, simmim
from swinmesh.swin.weights.load import copy_into
from swinmesh.swin.weights.shapes import OPTION_KEYS, SHAPE_KEYS, measure
from swinmesh.swin.weights.sources import Source, Weights, open_weights

log = logging.getLogger(__name__)


def create_model(
    name: str | ModelSettings,
    num_classes: int | None = None,
    image_size: int | Sequence[int] | None = None,
    drop_path: float | None = None,
    recompute: Recompute = "cheap",
    compile: bool = False,
    *,
    seed: int | None = None,
    pretrained: Source | None = None,
    features_only: bool = False,
    out_indices: Indices = None,
    **changes: Any,
) -> Swin:
    """A Swin: micro, tiny, small, base or large, or one of those with `v2_` before it.

    `num_classes` is 1,000 by default; with 0, the model gives its pooled features. `image_size` is
    a number or (height, width). It and `drop_path` default to the size's own. `changes` are other
    keys of `model`, such as `window=12`. Without a `seed`, the weights follow `torch.manual_seed`.

    `pretrained` is any source of `load_weights`. Its class count, image size, bands, windows and
    options are then the defaults. With `features_only`, the model gives the maps of `out_indices`.
    """
    if pretrained is True:
        raise UserError(
            'pretrained names the weights, such as "microsoft/swin-tiny-patch4-window7-224".'
        )
    if changes.get("weights"):
        raise UserError("create_model takes no weights; give them as pretrained=.")
    if changes.get("modify"):
        raise UserError("create_model takes no modify; call your function on the model after it.")
    if changes.get("decoder") and features_only:
        raise UserError("A backbone has no decoder. Leave out decoder or features_only.")
    if out_indices is not None and not features_only:
        raise UserError("out_indices needs features_only=True.")
    if recompute not in get_args(Recompute):
        raise UserError(f"recompute is none, cheap or full, not {recompute!r}.")
    if drop_path is not None:
        changes["drop_path"] = drop_path
    settings = _settings_of(name, changes)
    weights = None if pretrained in (None, False) else open_weights(pretrained)
    knows_windows = "window" in changes or isinstance(name, ModelSettings)
    if weights is not None:
        if not (features_only or settings.decoder):
            _check_classifier(weights, num_classes, knows_windows)
        if num_classes is None and not settings.decoder:
            num_classes = weights.num_classes
        settings = _settings_of(name, _settings_from(weights, settings) | changes)
        image_size = image_size or weights.metadata.preprocessing.get("image_size")
    if image_size is None:
        image_size = settings.native_size
    size = tuple(image_size) if isinstance(image_size, Iterable) else (image_size, image_size)
    if len(size) != 2 or not all(isinstance(side, Integral) for side in size):
        raise UserError(f"image_size is a number or (height, width), not {image_size!r}.")
    if num_classes is None:
        num_classes = 0 if settings.decoder else 1000
    check_classes(num_classes)
    model = build_model(
        settings,
        num_classes,
        (size[0], size[1]),
        recompute,
        seed=seed,
        features_only=features_only,
        out_indices=out_indices,
        initialised=weights is None or num_classes != weights.num_classes,
    )
    if compile:
        model.compile_blocks()
    if weights is not None:
        copy_into(model, weights)
        fidelity.report(weights, model, fine_tuning=False, knows_windows=knows_windows)
    return model


def _settings_of(name: str | ModelSettings, changes: dict[str, Any]) -> ModelSettings:
    if isinstance(name, str):
        return named(name, **changes)
    return checked(name.model_dump(exclude={"modify"}) | changes)


def _check_classifier(weights: Weights, num_classes: int | None, knows_windows: bool) -> None:
    """Refuse to guess at the source's own classifier. One for other classes will be trained."""
    if num_classes is None and weights.head_doubt:
        raise UserError(f"{weights.head_doubt} In Python, give create_model num_classes= to do so.")
    keeps_head = weights.num_classes and num_classes in (None, weights.num_classes)
    if keeps_head and fidelity.lacks_windows(weights) and not knows_windows:
        raise UserError(
            f"{weights.source} holds a Swin V2 and does not record its windows. Give create_model "
            "the window= and image_size= of its training, and its pretrained_window= if it had one."
        )


def _settings_from(weights: Weights, own: ModelSettings) -> dict[str, Any]:
    """Nothing for weights of another size, which loading then explains."""
    held, keys = measure(weights), {*OPTION_KEYS, "in_chans"}
    if any(getattr(held, key) != getattr(own, key) for key in SHAPE_KEYS):
        return {}
    if not fidelity.lacks_windows(weights):
        keys |= {"window", "pretrained_window", "native_size"}
    return held.model_dump(include=keys)


def rebuild(
    weights: Weights,
    settings: ModelSettings,
    size: Size,
    *,
    double: bool = False,
    head: edits.Modify | None = None,
    modify: edits.Modify | None = None,
) -> nn.Module:
    """Filled with `weights`, and in eval mode. `modify` takes the place of `settings.modify`.

    `head` gives the Swin a task's own head, ahead of that.
    """
    is_stock = not (head or modify or settings.modify or weights.metadata.edits)
    swin = build_model(settings, weights.num_classes or 0, size, seed=0, initialised=not is_stock)
    if modify is None and settings.modify:
        modify = _recorded(settings.modify, weights)
    model = edits.apply(swin, (weights.metadata.config or {}).get("seed", 0), head, modify)
    fill(model.double() if double else model, weights)
    return model.eval()


def fill(model: nn.Module, weights: Weights) -> None:
    """As `load_weights`, but for scoring: the model must compute what the source did."""
    if not weights.metadata.edits and (own := edits.edits_of(model)):
        raise UserError(
            f"{weights.source} holds a stock Swin, and this model is changed: "
            f"{edits.in_words(own)}. Train it first, with model.weights={shell(weights.source)}."
        )
    _, swin = edits.find_swin(model)
    if swin.num_classes != (weights.num_classes or 0):
        raise UserError(
            f"{weights.source} has {weights.num_classes} classes, and model= has "
            f"{swin.num_classes}."
        )
    if (bands := measure(weights).in_chans) != swin.settings.in_chans:
        raise UserError(
            f"{weights.source} takes {bands} bands, and the model {swin.settings.in_chans}. "
            f"Choose {bands} with data.bands, or fine-tune first, with model.weights."
        )
    if swin.settings.decoder and not weights.metadata.edits:
        _check_decoder(weights, swin)
    copy_into(model, weights)
    fidelity.check_model(weights, swin)


def _check_decoder(weights: Weights, swin: Swin) -> None:
    if not simmim.fits(weights.decoder, swin):
        raise UserError(
            f"{weights.source} has no decoder that gives a token's {swin.settings.stride} x "
            f"{swin.settings.stride} pixels. Pre-train one first, with task=simmim."
        )


def _recorded(recipe: Plugin, weights: Weights) -> edits.Modify:
    """The `model.modify` function that a checkpoint names. For safety, never a library's."""
    keys = shell(*(f"model.modify.{key}={value}" for key, value in recipe.model_dump().items()))
    changed = f"{weights.source} holds a model that {recipe.target} changed"
    if plugins.is_a_library(recipe.target.partition(".")[0]):
        raise UserError(
            f"{changed}. A checkpoint may not call a library by itself. To allow it, add: {keys}"
        )
    with suppress(UserError):
        if is_the_users(recipe, "model.modify"):
            modify = edits.named(recipe)
            log.info(f"Rebuilding the model with {recipe.target}.")
            return modify
    stock = (
        " It replaced no layer, but may have set their attributes. If it only froze or set "
        "weights, the stock model is the same: add model.modify=null"
    )
    raise UserError(
        f"{changed}, which cannot be imported and called here. Go to the folder of its module, "
        "name it anew with model.modify._target_, or pass it to swinmesh.evaluate as model=."
        f"{'' if weights.metadata.edits else stock}"
    )


def is_the_users(recipe: Plugin, section: str) -> bool:
    """Whether it can be imported, and is no library's, even through the user's module."""
    with suppress(UserError):
        if not plugins.is_a_library(recipe.target.partition(".")[0]):
            home = plugins.resolve(recipe, section).__module__
            return bool(home) and not plugins.is_a_library(home.partition(".")[0])
    return False
