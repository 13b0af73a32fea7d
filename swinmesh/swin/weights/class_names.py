"""Which class each row of a head stands for."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from swinmesh.runtime import wordnet
from swinmesh.runtime.errors import UserError
from swinmesh.swin.weights.key_names import KEY_NAMES
from swinmesh.swin.weights.metadata import WNID
from swinmesh.swin.weights.sources import Weights

log = logging.getLogger(__name__)

IMAGENET_22K = 21841
_STAND_IN = {"n04399382": 5564}
"""ImageNet-1k's teddy bear has no row in the 22k heads. The official repo takes this one."""
_LAST_KNOWN_ROW = 21817


class Classes(NamedTuple):
    names: tuple[str, ...]
    """As a dataset's folders would be called: wnids for ImageNet, numbers if nothing is known."""
    stated: bool
    """Whether the source itself states these names. If so, other names mean other classes."""
    is_22k: bool = False

    def rows(self) -> dict[str, int]:
        """The row of each name."""
        rows = {name: row for row, name in enumerate(self.names)}
        return rows | _STAND_IN if self.is_22k else rows

    @property
    def nameless(self) -> bool:
        return not self.stated and are_numbers(self.names)

    def match_by_name(self, names: Sequence[str]) -> bool:
        """Whether a name among both these and `names` means one class.

        Numbers may be bare indices, so a subset of them need not mean the same classes.
        """
        has_numbers = are_numbers(self.names) or are_numbers(names)
        return not self.nameless and (len(names) == len(self.names) or not has_numbers)

    def match_by_position(self, names: Sequence[str]) -> bool:
        """Whether `names` may be these classes, called otherwise."""
        has_numbers = are_numbers(self.names) or are_numbers(names)
        return len(names) == len(self.names) and (has_numbers or not self.stated)


def are_numbers(names: Iterable[str]) -> bool:
    return all(map(str.isdecimal, names))


def imagenet() -> tuple[str, ...]:
    return tuple(wordnet.imagenet_1k())


def imagenet_22k() -> tuple[str, ...]:
    """The rows of the published Swins' 22k heads. Those after ImageNet-1k's last are numbered.

    They follow Google's list of 21,843 wnids. timm's list of the matching length has two gaps, and
    would give 282 of ImageNet-1k's classes a neighbour's row.
    """
    known = wordnet.imagenet_21k()[: _LAST_KNOWN_ROW + 1]
    return *known, *map(str, range(len(known), IMAGENET_22K))


def with_1k_head(weights: Weights) -> Weights:
    """ImageNet-22k weights, with only the rows of ImageNet-1k."""
    places, head = known_classes(weights).rows(), KEY_NAMES[weights.naming].head
    rows = [places[wnid] for wnid in imagenet()]
    log.info(f"Taking ImageNet-1k's rows of the 22k head of {weights.source}.")
    cut = {name: t[rows] for name, t in weights.tensors.items() if name.startswith(f"{head}.")}
    metadata = replace(weights.metadata, classes=None)
    return replace(weights, tensors=weights.tensors | cut, metadata=metadata)


def classes_of(weights: Weights) -> Classes:
    """The classes that the source predicts. Any doubt about its head or its names is an error."""
    if weights.decoder or weights.metadata.problem == "simmim":
        return Classes((), stated=True)
    if doubt := weights.head_doubt or weights.class_doubt:
        raise UserError(doubt)
    return known_classes(weights)


def known_classes(weights: Weights) -> Classes:
    """What is known of the head's rows, which is enough to start fine-tuning from them."""
    count, names = weights.num_classes, weights.metadata.classes
    if count is None:
        raise UserError(
            f"{weights.source} is a backbone with no classifier head. Fine-tune it first, with "
            "`swinmesh train model.weights=...`."
        )
    # transformers names ImageNet's classes in English, and two of them alike.
    if count == 1000 and (names is None or names[0].startswith("tench")):
        return Classes(imagenet(), stated=False)
    if count == IMAGENET_22K and (names is None or names[0].startswith("organism")):
        return Classes(imagenet_22k(), stated=False, is_22k=True)
    return Classes(names or tuple(map(str, range(count))), stated=names is not None)


def sorted_names(names: Iterable[str], order: str) -> list[str]:
    """As torchvision sorts class folders (text: 1, 10, 2), or as timm does (natural: 1, 2, 10)."""

    def natural(name: str) -> list[int | str]:
        return [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", name.lower())]

    return sorted(names, key=natural) if order == "natural" else sorted(names)


def readable(names: Sequence[str]) -> list[str]:
    """The names, with each wnid put into English."""
    return [wordnet.english().get(name, name) if WNID.fullmatch(name) else name for name in names]
