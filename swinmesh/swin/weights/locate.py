"""Finding the Swin among a checkpoint's tensors, and which layer beside it is its classifier."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.text import shell
from swinmesh.swin.weights import key_names
from swinmesh.swin.weights.key_names import KEY_NAMES, KeyNames, depths_of, names_of, version_of
from swinmesh.swin.weights.metadata import IMAGENET_COLOURS
from swinmesh.swin.weights.state_dicts import EMA_KEYS

log = logging.getLogger(__name__)

_FEWEST_TENSORS = 8
"""Another kind of transformer may share this many names with a Swin."""
_AVERAGES = {*EMA_KEYS, "encoder_k"}
"""Modules that are a moving average of another. MoBY's key encoder is one."""
MERGE_ADAPTER = (
    "swinmesh loads only merged weights: load the model with peft, save the result of "
    "merge_and_unload() to a new folder, and copy any preprocessor_config.json there."
)
_ADAPTER = re.compile(r"\.(base_layer|modules_to_save|lora_\w+|ia3_l|(hada|lokr|oft)_\w+)(\.|$)")
_OF_TRAINING = re.compile(r"mask_token$|^ema_")
_OF_A_LOSS = re.compile(r"loss|criterion|metric|(class|pos)_weight")
_OF_FEATURE_MAPS = re.compile(r"(^|\.)(backbone\.norm\d+|hidden_states_norms)\.")
_NO_CLASSIFIER = re.compile(r"proj|embed|neck|pool|feat|decod|pre_logits|hidden|reduc")


class Found(NamedTuple):
    prefix: str
    naming: str
    tensors: dict[str, Tensor]
    """Under the naming's own names, with the head if it is where the naming has it."""
    module: str
    """The prefix of the module that holds the Swin and that head."""
    aside: list[str]
    """The source's names of all other tensors."""
    beside: Mapping[str, Tensor] = {}
    """Those of them that belong to no other Swin."""
    shares: bool = False
    """Whether some of those may serve another Swin too, as in an ensemble."""

    @property
    def names(self) -> KeyNames:
        return names_of(self.naming, version_of(self.tensors))


def find(tensors: Mapping[str, Tensor], source: str, prefix: str | None, ema: bool) -> Found:
    """The Swin under `prefix`, or else the only one. `ema` asks for an averaged copy."""
    # timm's `features_only` joins each stage's number to its name.
    tensors = {re.sub(r"\blayers_(?=\d+\.)", "layers.", name): t for name, t in tensors.items()}
    swins = _candidates(tensors)
    if not swins:
        _check_layers(tensors, source)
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
    _check_layers(swin.tensors, source)
    if cause := _other_stem(swin.tensors, swin.names) or _lacking_layer(swin.tensors, swin.names):
        raise UserError(
            f"{source} is a variant of Swin that swinmesh does not have: {cause}. Choose other "
            "weights."
        )

    own, branches = _branch(swin, swins), [_branch(each, swins) for each in swins]
    beside = {
        name: tensors[name]
        for name in swin.aside
        if max(filter(name.startswith, branches), key=len, default=own) == own
    }
    shares = len(plain) > 1 and not all(name.startswith(own) for name in beside)
    return swin._replace(beside=beside, shares=shares)


def _branch(swin: Found, swins: Sequence[Found]) -> str:
    """The prefix of the outermost module that holds `swin` and no other."""
    others = [other.module for other in swins if other is not swin]
    starts = ["", *(swin.module[: dot.end()] for dot in re.finditer(r"\.", swin.module))]
    return next((s for s in starts if not any(o.startswith(s) for o in others)), swin.module)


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
    return [swin for swin in best if key_names.votes(swin.tensors, swin.naming) > _FEWEST_TENSORS]


def _under(tensors: Mapping[str, Tensor], prefix: str, naming: str, version: int) -> Found:
    names = names_of(naming, version)
    own = {name: name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
    stages = len(depths_of((names.root + name for name in own.values()), naming, version))
    norm = names.norm.format(stages - 1).removeprefix(names.root)
    if f"{norm}.weight" not in own.values():
        # A detector has a norm for each feature map. The last one takes the classifier's place.
        last = re.compile(rf"^(norm{stages - 1}|hidden_states_norms\.stage{stages})(?=\.)")
        own = {name: last.sub(norm, inner) for name, inner in own.items()}
    parts = names.embed, names.position, names.block, norm
    modules = {part.removeprefix(names.root).partition(".")[0] for part in parts}
    renamed = {
        name: names.root + inner.replace(".rpe_mlp.", ".cpb_mlp.")
        for name, inner in own.items()
        if inner.partition(".")[0] in modules and not inner.endswith("mask_token")
    }
    module = prefix
    if f".{prefix}".endswith(f".{names.root}"):
        module = prefix.removesuffix(names.root)
        head = f"{names.head}.weight", f"{names.head}.bias"
        renamed |= {module + name: name for name in head if module + name in tensors}
    aside = [name for name in tensors if name not in renamed]
    return Found(prefix, naming, {new: tensors[old] for old, new in renamed.items()}, module, aside)


def _check_layers(names: Collection[str], source: str) -> None:
    """Refuse the relatives of Swin that swinmesh does not have, each by what sets it apart."""
    if any(".meta_mlp." in name for name in names):
        raise UserError(f"{source} is one of timm's swinv2_cr models, which are not Swin V2.")
    if adapted := list(filter(_ADAPTER.search, names)):
        raise UserError(f"{source} holds an adapter ({first_few(adapted, 2)}). {MERGE_ADAPTER}")


def _other_stem(tensors: Mapping[str, Tensor], names: KeyNames) -> str | None:
    weight = tensors.get(f"{names.embed}.weight")
    stem = names.embed.rpartition(".")[0] + "."
    convolutions = [name for name, t in tensors.items() if name.startswith(stem) and t.ndim == 4]
    if set(convolutions) - {f"{names.embed}.weight", names.position}:
        return f"it has a convolutional stem ({first_few(convolutions, 3)}) as its patch embedding"
    if weight is None:
        return None
    if weight.ndim != 4:
        return f"its patch embedding has the shape {list(weight.shape)}, so is no 2-D convolution"
    height, width = weight.shape[2:]
    return None if height == width else f"its patches of {height} x {width} px are not square"


def _lacking_layer(tensors: Mapping[str, Tensor], names: KeyNames) -> str | None:
    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in tensors)

    embed_norm = has(f"{names.embed_norm}.weight") or has(f"{names.embed_norm}.bias")
    if has(f"{names.embed}.weight") and not embed_norm:
        return "its patch embedding has no norm"
    if not (has(f"{names.qkv[0]}.bias") or has(names.qv_bias[0])):
        return "its attention has no qkv bias"
    return None


def attach_head(swin: Found, source: str, chosen: str | None) -> tuple[dict[str, Tensor], str]:
    """The Swin's tensors, with the `chosen` or only linear layer as its head.

    Also, if other layers may take part in the source's prediction, why it cannot be scored.
    """
    head = swin.names.head
    usual, width = swin.module + head, _width(swin)
    own = {swin.module + n: t for n, t in swin.tensors.items() if n.startswith(f"{head}.")}
    others = {name: t for name, t in swin.beside.items() if not _is_idle(name, t)}
    layers = own | others
    matrices = {module: t for module, t in _weights(layers).items() if t.ndim == 2}
    fitting = [module for module, weight in matrices.items() if weight.shape[1] == width]

    if chosen is not None and chosen not in fitting:
        raise UserError(
            f"{source} has no linear layer {chosen!r} that takes the Swin's {width} features. "
            f"Those that do: {first_few(fitting) or 'none'}."
        )
    if chosen is None and (width is None or (not others and len(fitting) == len(matrices))):
        _log_unused(swin, usual, source)
        no_bias = (
            f"{source} has no bias for its head. If it was trained without one, name it as "
            f"{shell(f'{source}#head={usual}')}."
        )
        return swin.tensors, no_bias if own.keys() == {f"{usual}.weight"} else ""
    doubt = ""
    if chosen is None and len(fitting) == 1 and _is_certain(fitting[0], layers, swin):
        chosen = fitting[0]
        log.info(f"Taking {chosen} in {source} as the classifier.")
    elif chosen is None:
        readings = {m: len(matrices[m]) for m in fitting if _stands_alone(m, layers)}
        doubt = _explain(others or own, readings, source)
        chosen = usual if usual in readings else None  # Fine-tuning may start from it.

    _log_unused(swin, chosen, source)
    tensors = {name: t for name, t in swin.tensors.items() if swin.module + name not in own}
    if chosen is not None:
        tensors[f"{head}.weight"] = weight = matrices[chosen]
        bias = {**own, **swin.beside}.get(f"{chosen}.bias")
        tensors[f"{head}.bias"] = weight.new_zeros(len(weight)) if bias is None else bias
    return tensors, doubt


def _width(swin: Found) -> int | None:
    """The channels of the last stage; None in a damaged file, which loading then explains."""
    version = version_of(swin.tensors)
    last = len(depths_of(swin.tensors, swin.naming, version)) - 1
    block = key_names.block_name(swin.naming, last, 0, version)
    fc1 = swin.tensors.get(f"{block}.{swin.names.fc1}.weight")
    return fc1.shape[1] if fc1 is not None and fc1.ndim == 2 else None


def _weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each module's weight."""
    return {n.removesuffix(".weight"): t for n, t in tensors.items() if n.endswith(".weight")}


def _is_idle(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is known to have no effect on a prediction, or only the usual one."""
    if _OF_TRAINING.search(name) or _OF_FEATURE_MAPS.search(name):
        return True
    if _OF_A_LOSS.search(name):
        return tensor.ndim < 2  # A margin loss holds the classifier.
    if (colour := re.search(r"(mean|std)$", name)) and tensor.numel() == 3:
        usual, values = torch.tensor(IMAGENET_COLOURS[colour[1]]), tensor.flatten().float().cpu()
        return any(values.allclose(usual * scale, rtol=2e-3) for scale in (1, 255))
    return not tensor.ndim and not tensor.is_floating_point()  # A counter.


def _is_certain(module: str, layers: Mapping[str, Tensor], swin: Found) -> bool:
    """One without a bias may be a cosine classifier, and one with such a name an embedding."""
    is_alone = layers.keys() == {f"{module}.weight", f"{module}.bias"} and not swin.shares
    return is_alone and not _NO_CLASSIFIER.search(module.removeprefix(swin.module))


def _stands_alone(module: str, layers: Mapping[str, Tensor]) -> bool:
    """Whether no other linear layer or norm has the shape to come just before or after it."""
    weights = _weights(layers)
    outputs, inputs = weights.pop(module).shape
    neighbours = (t for t in weights.values() if t.ndim in (1, 2))
    return not any(len(t) == inputs or t.shape[-1] == outputs for t in neighbours)


def _explain(layers: Mapping[str, Tensor], readings: Mapping[str, int], source: str) -> str:
    modules = dict.fromkeys(name.rpartition(".")[0] or name for name in layers)
    keys = [f"{shell(f'checkpoint={source}#head={m}')} ({n} classes)" for m, n in readings.items()]
    choice = (
        "If it is one linear layer of the pooled features, name that layer: "
        f"{' or '.join(keys[:4])}. "
    )
    return (
        f"{source} has layers beside the Swin ({first_few(modules)}), and a state dict does not "
        f"say how they make its prediction. {choice if keys else ''}To train a new head on its "
        f"Swin, give `swinmesh train` {shell(f'model.weights={source}')}."
    )


def _log_unused(swin: Found, head: str | None, source: str) -> None:
    unused = (name for name in swin.aside if name.rpartition(".")[0] != head)
    if groups := Counter(_group(name, swin.prefix) for name in unused):
        log.info(
            f"Taking the Swin under {swin.prefix or 'no prefix'} from {source}. Left aside: "
            f"{first_few((f'{group} ({count})' for group, count in groups.items()), 8)}."
        )


def _group(name: str, prefix: str) -> str:
    """The outermost module that holds `name` and not the Swin."""
    parts, own = name.split("."), prefix.split(".")
    shared = next((i for i, pair in enumerate(zip(parts, own)) if pair[0] != pair[1]), 0)  # noqa: B905
    return ".".join(parts[: shared + 1])
