"""The sharding rules: each parameter's and activation's signature on the (dp, tp) mesh."""

from fnmatch import fnmatchcase

from swinmesh.parallel.layout import Layout
from swinmesh.parallel.sbp import B, S, Signature
from swinmesh.parallel.settings import Mode
from swinmesh.swin.edits import OUTSIDE

# On the tp axis; the first match wins. A linear weight is [out, in].
WEIGHTS = {
    "batch": {"*": B},
    "heads": {
        "stages.*.blocks.*.attn.qkv.*": S(0),  # its rows run head by head
        "stages.*.blocks.*.attn.table": S(1),
        "stages.*.blocks.*.attn.[qv]_bias": S(0),
        "stages.*.blocks.*.attn.logit_scale": S(0),
        "stages.*.blocks.*.attn.cpb.out.weight": S(0),
        "stages.*.blocks.*.attn.proj.weight": S(1),  # its output is P, reduced before the bias
        "stages.*.blocks.*.mlp.fc1.*": S(0),
        "stages.*.blocks.*.mlp.fc2.weight": S(1),  # likewise
        "*": B,
    },
}

ACTIVATIONS = {"batch": Signature([S(0), S(0)]), "heads": Signature([S(0), B])}


def mode_of(name: str, layout: Layout) -> Mode:
    """The mode that a parameter works in. Images arrive split; the head follows the last stage."""
    match name.split("."):
        case ["embed", *_]:
            return "batch"
        case ["stages", stage, *_]:
            return layout.stages[int(stage)]
        case [outer, *_] if outer.startswith(OUTSIDE):
            return "batch"
    return layout.stages[-1]


def weight_signature(name: str, layout: Layout) -> Signature:
    rules = WEIGHTS[mode_of(name, layout)]
    on_tp = next(sbp for pattern, sbp in rules.items() if fnmatchcase(name, pattern))
    return Signature([S(0) if layout.fsdp else B, on_tp])


def enters_split(name: str, layout: Layout) -> bool:
    """Whether a parameter is replicated, and its layer's output goes into split weights."""
    layers = "attn.norm", "mlp.norm", "attn.cpb.hidden"
    matches = (fnmatchcase(name, f"stages.*.blocks.*.{layer}.*") for layer in layers)
    return mode_of(name, layout) == "heads" and any(matches)


def is_replicated(name: str, layout: Layout) -> bool:
    """Whether the ranks of a tp group each hold a copy of a parameter."""
    return weight_signature(name, layout)[1] == B


def has_partial_gradient(name: str, layout: Layout) -> bool:
    """Whether each tp rank has a part of a parameter's gradient: its own images', or heads'."""
    return mode_of(name, layout) == "batch" or enters_split(name, layout)
