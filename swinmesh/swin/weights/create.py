"""The public `create_model`, which can also load weights."""

from collections.abc import Sequence
from typing import Any

from swinmesh.errors import UserError
from swinmesh.swin import factory
from swinmesh.swin.features import Indices
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import ModelSettings, Recompute
from swinmesh.swin.weights.load import load_weights
from swinmesh.swin.weights.shapes import OPTION_KEYS, SHAPE_KEYS, measure, v2_windows
from swinmesh.swin.weights.sources import Source, Weights, open_weights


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

    `pretrained` is any source of `load_weights`. Its class count, image size, windows and options
    are then the defaults. With `features_only`, the model gives the maps of `out_indices`.
    """
    if pretrained is True:
        raise UserError(
            'pretrained names the weights, such as "microsoft/swin-tiny-patch4-window7-224".'
        )
    weights = None if pretrained in (None, False) else open_weights(pretrained)
    if weights is not None:
        own = factory.settings_of(name, changes)
        num_classes = weights.num_classes if num_classes is None else num_classes
        changes = _settings_from(weights, own) | changes
        image_size = image_size or weights.metadata.preprocessing.get("image_size")
    model = factory.create_model(
        name,
        1000 if num_classes is None else num_classes,
        image_size,
        drop_path,
        recompute,
        compile,
        seed=seed,
        features_only=features_only,
        out_indices=out_indices,
        **changes,
    )
    if weights is not None:
        load_weights(model, weights)
    return model


def _settings_from(weights: Weights, own: ModelSettings) -> dict[str, Any]:
    """Nothing for weights of another size, which loading then explains."""
    held, keys = measure(weights), set(OPTION_KEYS)
    if any(getattr(held, key) != getattr(own, key) for key in SHAPE_KEYS):
        return {}
    if held.version == 1 or weights.metadata.settings or v2_windows(weights, held.patch):
        keys |= {"window", "pretrained_window", "native_size"}
    return held.model_dump(include=keys)
