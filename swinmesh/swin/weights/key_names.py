"""What each project calls a Swin's tensors, and conversion between their names and ours."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from swinmesh.swin.settings import ModelSettings


class KeyNames(NamedTuple):
    """Module names. In `block` and `merge`, the stage's index is `stride * stage + offset`."""

    embed: str
    embed_norm: str
    block: str
    merge: str
    norm: str
    head: str
    attn_norm: str = "norm1"
    qkv: tuple[str, ...] = ("attn.qkv",)
    table: str = "attn.relative_position_bias_table"
    proj: str = "attn.proj"
    mlp_norm: str = "norm2"
    fc1: str = "mlp.fc1"
    fc2: str = "mlp.fc2"
    stride: int = 1
    block_offset: int = 0
    merge_offset: int = 0


_OFFICIAL = KeyNames(
    embed="patch_embed.proj",
    embed_norm="patch_embed.norm",
    block="layers.{}.blocks.{}",
    merge="layers.{}.downsample",
    norm="norm",
    head="head",
)
_HF = KeyNames(
    embed="swin.embeddings.patch_embeddings.projection",
    embed_norm="swin.embeddings.norm",
    block="swin.encoder.layers.{}.blocks.{}",
    merge="swin.encoder.layers.{}.downsample",
    norm="swin.layernorm",
    head="classifier",
    attn_norm="layernorm_before",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    table="attention.relative_position_bias.relative_position_bias_table",
    proj="attention.o_proj",
    mlp_norm="layernorm_after",
)
KEY_NAMES = {
    "swinmesh": KeyNames(
        embed="embed.proj",
        embed_norm="embed.norm",
        block="stages.{}.blocks.{}",
        merge="stages.{}.merge",
        norm="norm",
        head="head",
        attn_norm="attn.norm",
        table="attn.table",
        mlp_norm="mlp.norm",
    ),
    # timm merges at the start of the next stage. Its older files have the official key names.
    "timm": _OFFICIAL._replace(head="head.fc", merge_offset=1),
    "official": _OFFICIAL,
    "torchvision": KeyNames(
        embed="features.0.0",
        embed_norm="features.0.2",
        block="features.{}.{}",
        merge="features.{}",
        norm="norm",
        head="head",
        fc1="mlp.0",
        fc2="mlp.3",
        stride=2,
        block_offset=1,
        merge_offset=2,
    ),
    # transformers has one set of names for its modules, and an older one for its files.
    "hf": _HF,
    "hf-hub": _HF._replace(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        table="attention.self.relative_position_bias_table",
        proj="attention.output.dense",
        fc1="intermediate.dense",
        fc2="output.dense",
    ),
}


def block_name(naming: str, stage: int, block: int) -> str:
    theirs = KEY_NAMES[naming]
    return theirs.block.format(theirs.stride * stage + theirs.block_offset, block)


@cache
def key_map(depths: tuple[int, ...], naming: str) -> dict[str, tuple[str, ...]]:
    """Each of our keys, with the keys that hold it in `naming`: three for a split qkv, else one."""
    theirs = KEY_NAMES[naming]
    keys: dict[str, tuple[str, ...]] = {}

    def module(ours: str, *names: str) -> None:
        for leaf in ("weight", "bias"):
            keys[f"{ours}.{leaf}"] = tuple(f"{name}.{leaf}" for name in names)

    module("embed.proj", theirs.embed)
    module("embed.norm", theirs.embed_norm)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            ours, name = f"stages.{stage}.blocks.{block}", block_name(naming, stage, block)
            module(f"{ours}.attn.norm", f"{name}.{theirs.attn_norm}")
            keys[f"{ours}.attn.table"] = (f"{name}.{theirs.table}",)
            module(f"{ours}.attn.qkv", *(f"{name}.{part}" for part in theirs.qkv))
            module(f"{ours}.attn.proj", f"{name}.{theirs.proj}")
            module(f"{ours}.mlp.norm", f"{name}.{theirs.mlp_norm}")
            module(f"{ours}.mlp.fc1", f"{name}.{theirs.fc1}")
            module(f"{ours}.mlp.fc2", f"{name}.{theirs.fc2}")
        if stage + 1 < len(depths):
            name = theirs.merge.format(theirs.stride * stage + theirs.merge_offset)
            module(f"stages.{stage}.merge.norm", f"{name}.norm")
            keys[f"stages.{stage}.merge.reduction.weight"] = (f"{name}.reduction.weight",)
    module("norm", theirs.norm)
    module("head", theirs.head)
    return keys


def to_naming(
    tensors: Mapping[str, Tensor], settings: ModelSettings, naming: str
) -> dict[str, Tensor]:
    """Our parameters, or their gradients, as `naming` names and orders them. A subset will do."""
    keys = key_map(settings.depths, naming)
    converted: dict[str, Tensor] = {}
    for ours, tensor in tensors.items():
        if naming != "swinmesh" and (heads := _qkv_heads(ours, settings)):
            tensor = _swap_rows(tensor, heads, 3)
        converted.update(zip(keys[ours], tensor.chunk(len(keys[ours])), strict=True))
    return converted


def from_naming(
    tensors: Mapping[str, Tensor], settings: ModelSettings, naming: str
) -> dict[str, Tensor]:
    """The inverse of `to_naming`. Whatever is no parameter of this model is left out."""
    converted = {}
    for ours, names in key_map(settings.depths, naming).items():
        if all(name in tensors for name in names):
            parts = [tensors[name] for name in names]
            tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
            if naming != "swinmesh" and (heads := _qkv_heads(ours, settings)):
                tensor = _swap_rows(tensor, 3, heads)
            converted[ours] = tensor
    return converted


def _qkv_heads(ours: str, settings: ModelSettings) -> int | None:
    return settings.heads[int(ours.split(".")[1])] if ".attn.qkv." in ours else None


def _swap_rows(tensor: Tensor, outer: int, inner: int) -> Tensor:
    """Rows in the order (outer, inner, channel) -> (inner, outer, channel)."""
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


def detect_naming(names: Iterable[str]) -> str | None:
    """The naming that explains most of `names`, so that a damaged file is still recognised."""
    found = set(names)
    votes = {
        naming: sum(name in found for keys in key_map((2,) * 4, naming).values() for name in keys)
        for naming in KEY_NAMES
    }
    # Only the official repo merges in the first stage; the later merges share their names.
    if any(name.startswith("layers.0.downsample.") for name in found):
        votes["timm"] = 0
    naming = max(votes, key=lambda naming: votes[naming])
    # Other transformers share the names of the stem, the norms and the head.
    table = re.compile(r"relative_position_bias_table$|\.attn\.table$")
    return naming if votes[naming] > 8 and any(map(table.search, found)) else None
