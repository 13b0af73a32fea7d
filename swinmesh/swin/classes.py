"""Which class each row of a head stands for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from swinmesh.errors import UserError
from swinmesh.swin.sources import Weights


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
    count, names = weights.num_classes, weights.notes.classes
    if count is None:
        raise weights.headless()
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

    english = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    english |= ImageNetInfo().label_descriptions(as_dict=True)
    return [english.get(name, name) for name in names]
