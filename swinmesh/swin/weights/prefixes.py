"""Finding the Swin among a checkpoint's tensors, under whatever prefix it has."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from swinmesh.errors import UserError, first_few
from swinmesh.swin.weights import key_names
from swinmesh.swin.weights.key_names import KEY_NAMES, KeyNames, names_of
from swinmesh.swin.weights.state_dicts import EMA_KEYS

log = logging.getLogger(__name__)

_AVERAGES = {*EMA_KEYS, "encoder_k"}
"""Modules that are a moving average of another. MoBY's key encoder is one."""
_NOT_OURS = re.compile(r"(embeddings\.)?mask_token$|norm\d+\.|hidden_states_norms\.")
"""What pre-training and detectors add to the Swin's own module."""


class Found(NamedTuple):
    prefix: str
    naming: str
    tensors: dict[str, Tensor]
    """Under the naming's own names."""
    aside: list[str]


def find(tensors: Mapping[str, Tensor], source: str, prefix: str | None, ema: bool) -> Found:
    """The Swin under `prefix`, or else the only one. `ema` asks for an averaged copy."""
    if any(".meta_mlp." in name for name in tensors):
        raise UserError(f"{source} is one of timm's swinv2_cr models, which are not Swin V2.")
    # timm's `features_only` joins each stage's number to its name.
    tensors = {re.sub(r"\blayers_(?=\d+\.)", "layers.", name): t for name, t in tensors.items()}
    swins = _candidates(tensors)
    if not swins:
        raise UserError(
            f"{source} holds no Swin with the key names of swinmesh, the official repo, timm, "
            f"torchvision, transformers or OpenMMLab. Its keys are {first_few(tensors, 3)}."
        )
    names = first_few(swin.prefix or "no prefix" for swin in swins)
    averaged = [swin for swin in swins if _AVERAGES & set(swin.prefix.split("."))]
    plain = [swin for swin in swins if not _AVERAGES & set(swin.prefix.split("."))]
    chosen = averaged if ema else plain or averaged
    if prefix is not None:
        named = [swin for swin in swins if swin.prefix.rstrip(".") == prefix.rstrip(".")]
        if not named:
            raise UserError(f"{source} has no Swin under {prefix!r}. It has one under: {names}")
        chosen = named if not ema or _AVERAGES & set(prefix.split(".")) else []
    if not chosen:
        raise UserError(f"{source} holds no EMA weights; ask for its plain weights instead.")
    if len(chosen) > 1:
        example = chosen[0].prefix.rstrip(".")
        raise UserError(
            f"{source} holds {len(swins)} Swins, under {names} Which one? Add it to the name, as "
            f"in FILE#{example}, or give load_weights prefix={example!r}."
        )
    (swin,) = chosen
    root = names_of(swin.naming, key_names.version_of(swin.tensors)).root
    for other in swins:
        if other is not swin and other.prefix.startswith(swin.prefix):
            inner = other.prefix.removeprefix(swin.prefix)
            for name in [n for n in swin.tensors if inner and n.startswith(root + inner)]:
                del swin.tensors[name]
                swin.aside.append(swin.prefix + name.removeprefix(root))
    if swin.aside:
        groups = Counter(_group(name, swin.prefix) for name in swin.aside)
        log.warning(
            f"Taking the Swin under {swin.prefix or 'no prefix'} from {source}. Left aside: "
            f"{first_few((f'{group} ({count})' for group, count in groups.items()), 8)}."
        )
    return swin


def _group(name: str, prefix: str) -> str:
    """The outermost module that holds `name` and not the Swin."""
    parts, own = name.split("."), prefix.split(".")
    shared = next((i for i, pair in enumerate(zip(parts, own)) if pair[0] != pair[1]), 0)  # noqa: B905
    return ".".join(parts[: shared + 1])


def _candidates(tensors: Mapping[str, Tensor]) -> list[Found]:
    """Each run of blocks with a position bias, in the naming that explains most of its tensors."""
    readings: dict[str, set[tuple[str, str, int]]] = {}
    for version in (1, 2):
        for naming in KEY_NAMES:
            names = names_of(naming, version)
            block = re.escape(names.block.removeprefix(names.root)).replace(r"\{\}", r"\d+")
            stem = names.block.removeprefix(names.root).partition("{")[0]
            mark = re.escape(names.table if version == 1 else names.scale)
            pattern = re.compile(rf"(|.*\.){block}\.{mark}")
            for match in filter(None, map(pattern.fullmatch, tensors)):
                readings.setdefault(match[1] + stem, set()).add((match[1], naming, version))

    def score(swin: Found) -> tuple[int, int]:
        return key_names.votes(swin.tensors, swin.naming), -list(KEY_NAMES).index(swin.naming)

    best = [max((_under(tensors, *way) for way in ways), key=score) for ways in readings.values()]
    return [swin for swin in best if key_names.detect_naming(swin.tensors)]


def _under(tensors: Mapping[str, Tensor], prefix: str, naming: str, version: int) -> Found:
    names = names_of(naming, version)
    own = {name: name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
    stages = len(key_names.depths_of((names.root + name for name in own.values()), naming, version))
    norm = names.norm.format(stages - 1).removeprefix(names.root)
    if f"{norm}.weight" not in own.values():
        # A detector has a norm for each feature map. The last one takes the classifier's place.
        last = re.compile(rf"^(norm{stages - 1}|hidden_states_norms\.stage{stages})(?=\.)")
        own = {name: last.sub(norm, inner) for name, inner in own.items()}
    renamed = {
        name: names.root + inner.replace(".rpe_mlp.", ".cpb_mlp.")
        for name, inner in own.items()
        if inner.startswith(f"{norm}.") or not _NOT_OURS.match(inner)
    }
    renamed |= _outer_head(tensors, prefix, names)
    aside = [name for name in tensors if name not in renamed]
    return Found(prefix, naming, {new: tensors[old] for old, new in renamed.items()}, aside)


def _outer_head(tensors: Mapping[str, Tensor], prefix: str, names: KeyNames) -> dict[str, str]:
    """The head beside a naming's root, unless another layer there may come before it."""
    if not names.root or not f".{prefix}".endswith(f".{names.root}"):
        return {}
    parent = prefix.removesuffix(names.root)
    beside = {
        name: name.removeprefix(parent)
        for name in tensors
        if name.startswith(parent) and not name.startswith(prefix)
        if not re.search(r"data_preprocessor\.|loss|criterion|^n_averaged$|^steps$", name)
    }
    head = {f"{names.head}.weight", f"{names.head}.bias"}
    return beside if set(beside.values()) <= head else {}
