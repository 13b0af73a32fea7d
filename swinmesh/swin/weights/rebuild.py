"""The model that weights belong to, with the changes that their run made to it."""

import logging
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from swinmesh import plugins
from swinmesh.errors import UserError
from swinmesh.settings import Plugin
from swinmesh.swin import edits
from swinmesh.swin.factory import create_model
from swinmesh.swin.geometry import Size
from swinmesh.swin.settings import ModelSettings
from swinmesh.swin.weights.load import load_weights
from swinmesh.swin.weights.sources import Weights
from swinmesh.text import shell

log = logging.getLogger(__name__)


def rebuild(
    weights: Weights,
    settings: ModelSettings,
    size: Size,
    *,
    double: bool = False,
    modify: edits.Modify | None = None,
) -> nn.Module:
    """Filled with `weights`, and in eval mode. `modify` takes the place of the run's own."""
    swin = create_model(settings, weights.num_classes or 0, size, seed=0, weights=None)
    model: nn.Module = swin
    try:
        modify = modify or _recorded(weights)
    except UserError as error:
        if weights.metadata.edits:
            raise
        log.warning(
            f"{error} No layer differs from the stock model, so that is used. This is right if the "
            "function only froze or set weights, and wrong if it changed a layer's attributes."
        )
    if modify is not None:
        model = edits.apply(modify, swin, seed=(weights.metadata.config or {}).get("seed", 0))
    fill(model.double() if double else model, weights)
    return model.eval()


def fill(model: nn.Module, weights: Weights) -> None:
    """As `load_weights`, but a change that the weights were not trained with is refused too."""
    if not weights.metadata.edits and (own := edits.edits_of(model)):
        raise UserError(
            f"{weights.source} holds a stock Swin, and this model is changed: "
            f"{edits.in_words(own)}. Train it first, with model.weights={shell(weights.source)}."
        )
    if (built_for := edits.find_swin(model)[1].num_classes) != (weights.num_classes or 0):
        raise UserError(
            f"{weights.source} has {weights.num_classes} classes, and model= has {built_for}."
        )
    load_weights(model, weights)


def _recorded(weights: Weights) -> edits.Modify | None:
    """The `model.modify` function that a checkpoint names. For safety, never a library's."""
    recipe = weights.metadata.settings and weights.metadata.settings.modify
    if not recipe:
        return None
    keys = " ".join(f"model.modify.{key}={value}" for key, value in recipe.model_dump().items())
    changed = f"{weights.source} holds a model that {recipe.target} changed"
    if _is_a_library(recipe.target.partition(".")[0]):
        raise UserError(
            f"{changed}. A checkpoint may not call a library by itself. To allow it, add: {keys}"
        )
    try:
        _check_defining_module(recipe)
        modify = edits.named(recipe)
    except UserError:
        raise UserError(
            f"{changed}, which cannot be imported and called here. Go to the folder of its module, "
            "name it anew with model.modify._target_, or pass it to swinmesh.evaluate as model=."
        ) from None
    log.info(f"Rebuilding the model with {recipe.target}.")
    return modify


def _is_a_library(package: str) -> bool:
    if package == "__main__" or not package.isidentifier() or not (spec := find_spec(package)):
        return False
    if package == "swinmesh" or spec.origin in ("built-in", "frozen"):
        return True
    places = [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]
    return any(
        {"site-packages", "dist-packages"} & set(place.parts)
        or place.is_relative_to(sysconfig.get_path("stdlib"))
        for place in places
    )


def _check_defining_module(recipe: Plugin) -> None:
    """Refuse a library's function that is reached through an import in the user's module."""
    home = plugins.resolve(recipe, "model.modify").__module__
    if not home or _is_a_library(home.partition(".")[0]):
        raise UserError(f"{recipe.target} is a library's.")
