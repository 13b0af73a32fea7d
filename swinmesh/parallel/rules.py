"""The sharding rules: each parameter's and activation's signature on the (dp, tp) mesh."""

import re
from fnmatch import fnmatchcase

from swinmesh.parallel.layout import Layout
from swinmesh.parallel.sbp import B, S, Sbp, Signature
from swinmesh.parallel.settings import Mode

# On the tp axis, for a block of a stage on `heads`. All else is B. A linear weight is [out, in].
BY_HEAD = {
    "attn.qkv.weight": S(0),  # its rows run head by head
    "attn.qkv.bias": S(0),
    "attn.table": S(1),
    "attn.q_bias": S(0),
    "attn.v_bias": S(0),
    "attn.logit_scale": S(0),
    "attn.cpb.out.weight": S(0),
    "attn.proj.weight": S(1),  # its output is P, reduced before the bias
    "mlp.fc1.weight": S(0),
    "mlp.fc1.bias": S(0),
    "mlp.fc2.weight": S(1),  # likewise
}
BEFORE_THE_SPLIT = "attn.norm.*", "mlp.norm.*", "attn.cpb.hidden.*"
"""Replicated weights that feed only this rank's shard, so their gradients are partial sums."""

ACTIVATIONS = {
    "batch": Signature([S(0), S(0)]),
    "heads": Signature([S(0), B]),
    "windows": Signature([S(0), S(1)]),
}


def in_block(name: str) -> tuple[str, str] | None:
    """Split a name inside a block into the block's name and the rest; None for other names."""
    found = re.fullmatch(r"(stages\.\d+\.blocks\.\d+)\.(.+)", name)
    return (found[1], found[2]) if found else None


def mode_of(name: str, layout: Layout) -> Mode:
    """The mode that a layer works in. The embedding and the head are on `batch`."""
    match name.split("."):
        case ["stages", stage, *_]:
            return layout.stages[int(stage)]
        case ["norm", *_]:
            return layout.stages[-1]
    return "batch"


def built_in(name: str, layout: Layout) -> Sbp:
    inside = in_block(name)
    return BY_HEAD.get(inside[1], B) if inside and mode_of(name, layout) == "heads" else B


def on_tp(name: str, layout: Layout) -> Sbp:
    return Signature(layout.ruled[name])[0] if name in layout.ruled else built_in(name, layout)


def weight_signature(name: str, layout: Layout) -> Signature:
    return Signature([S(0) if layout.fsdp else B, on_tp(name, layout)])


def is_ruled(branch: str, layout: Layout) -> bool:
    """Whether `parallel.rules` decides how a branch is split."""
    return any(name.startswith(f"{branch}.") for name in layout.ruled)


def has_partial_gradient(name: str, layout: Layout) -> bool:
    """Whether each tp rank has only a partial sum of a replicated weight's gradient."""
    if mode_of(name, layout) != "heads":
        return True
    if not (inside := in_block(name)):
        return False
    block, rest = inside
    if is_ruled(f"{block}.{rest.partition('.')[0]}", layout):
        return name in layout.partial
    return any(fnmatchcase(rest, pattern) for pattern in BEFORE_THE_SPLIT)
