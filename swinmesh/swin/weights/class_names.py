"""Which class each row of a head stands for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from swinmesh.errors import UserError
from swinmesh.swin.weights.sources import Weights


class Classes(NamedTuple):
    names: tuple[str, ...]
    """As a dataset's folders would be called: wnids for ImageNet, numbers if nothing is known."""
    stated: bool
    """Whether the source gives these very names, so that other names mean other classes."""


def imagenet() -> tuple[str, ...]:
    """The 1,000 wnids, in the order of every published head."""
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_names())


def classes_of(weights: Weights) -> Classes:
    count, names = weights.num_classes, weights.metadata.classes
    if count is None:
        raise UserError(
            f"{weights.source} is a backbone with no classifier head. Fine-tune it first, with "
            "`swinmesh train model.weights=...`."
        )
    if names is not None and len(names) != count:
        raise UserError(
            f"The config of {weights.source} names {len(names)} classes, but its head has {count}; "
            "mend the config."
        )
    # transformers names ImageNet's classes in English, and two of them alike.
    if count == 1000 and (names is None or names[0].startswith("tench")):
        return Classes(imagenet(), stated=False)
    return Classes(names or tuple(map(str, range(count))), stated=names is not None)


def readable(names: Sequence[str]) -> list[str]:
    """The names, with each wnid put into English."""
    if not any(re.fullmatch(r"n\d{8}", name) for name in names):
        return list(names)
    from timm.data import ImageNetInfo

    english = {
        wnid: subset.label_name_to_description(wnid)
        for subset in (ImageNetInfo("imagenet-22k"), ImageNetInfo())
        for wnid in subset.label_names()
    }
    return [english.get(name, name) for name in names]
