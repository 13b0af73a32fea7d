"""Filling a model with anyone's Swin weights, adapted to its window and its classes."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.errors import UserError, first_few
from swinmesh.swin import edits
from swinmesh.swin.geometry import Size
from swinmesh.swin.model import Swin
from swinmesh.swin.weights.class_names import classes_of
from swinmesh.swin.weights.key_names import from_naming
from swinmesh.swin.weights.limits import difference
from swinmesh.swin.weights.shapes import check_fit, held_windows
from swinmesh.swin.weights.sources import Source, Weights, open_weights

log = logging.getLogger(__name__)


def load_weights(
    model: nn.Module,
    source: Source | Weights,
    *,
    ema: bool = False,
    classes: Sequence[str] | None = None,
) -> None:
    """Fill a model from `create_model` from a path, a state dict or a hub name.

    The key names are detected. Bias tables are resized to the model's windows, and with another
    class count the model keeps its own head. Any other misfit raises `UserError`, and changes
    nothing. `ema` takes the source's averaged weights. With `classes`, the names of the model's
    outputs, each output takes the source's row of the same name, if the source has one.
    """
    whole, model = model, _unwrapped(model)
    if classes is not None and len(classes) != model.num_classes:
        raise UserError(f"classes has {len(classes)} names, the model {model.num_classes} outputs.")
    weights = source if isinstance(source, Weights) else open_weights(source, ema)
    if weights.metadata.edits:
        return _load_edited(whole, weights, classes)
    check_fit(weights, model.settings)
    tensors = from_naming(weights.tensors, model.settings, weights.naming)
    _fit_tables(tensors, weights, model)
    _fit_head(tensors, weights, model, classes)
    model.load_state_dict(tensors)
    log.info("Loaded %s (%s key names).", weights.source, weights.naming)
    if cause := difference(weights.naming, model.settings, model.image_size):
        log.warning("At this image size, the weights' own library gives other logits: %s.", cause)


def resize_table(table: Tensor, old: Size, new: Size) -> Tensor:
    """[offsets, heads] Resample a bias table to another window, as the official repo does."""
    grid = table.t().reshape(1, -1, 2 * old[0] - 1, 2 * old[1] - 1)
    grid = grid.to(torch.promote_types(table.dtype, torch.float32))
    return F.interpolate(grid, (2 * new[0] - 1, 2 * new[1] - 1), mode="bicubic")[0].flatten(1).t()


def _unwrapped(model: nn.Module) -> Swin:
    """The Swin itself, also from inside `torch.compile` or DDP."""
    found = [module for module in model.modules() if isinstance(module, Swin)]
    if len(found) != 1:
        raise UserError(
            f"load_weights fills a model from create_model, not {type(model).__name__}."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError(
            "The model is on the meta device, which holds no values; build it on a CPU."
        )
    return found[0]


def _load_edited(model: nn.Module, weights: Weights, classes: Sequence[str] | None) -> None:
    """Nothing is known about layers of the user's, so nothing is adapted."""
    if mismatch := edits.mismatch(weights.metadata.edits, edits.edits_of(model)):
        raise UserError(
            f"{weights.source} holds a changed model, and this is another: {mismatch}. Make the "
            "same change, in a function that you give as model.modify._target_ or as model=."
        )
    if classes is not None and tuple(classes) != weights.metadata.classes:
        raise UserError(
            f"{weights.source} holds a changed model, whose head cannot be fitted to other classes."
        )
    own = dict(model.named_parameters()) | edits.saved_buffers(model)
    held = {name: tensor.shape for name, tensor in weights.tensors.items()}
    if odd := [n for n in own | held if n not in own or own[n].shape != held.get(n)]:
        raise UserError(
            f"{weights.source} holds a changed model, which cannot be fitted to other sizes, "
            f"windows or classes. These tensors differ: {first_few(odd)}."
        )
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(weights.tensors[name])
    log.info("Loaded %s.", weights.source)


def _fit_tables(tensors: dict[str, Tensor], weights: Weights, model: Swin) -> None:
    held = held_windows(weights, model.settings, model.windows)
    changes = []
    for stage, (old, new) in enumerate(zip(held, model.windows, strict=True)):
        if old != new:
            changes.append(f"stage {stage + 1} from {old[0]}x{old[1]} to {new[0]}x{new[1]}")
            for block in range(model.settings.depths[stage]):
                name = f"stages.{stage}.blocks.{block}.attn.table"
                tensors[name] = resize_table(tensors[name], old, new)
    if changes:
        log.warning(
            "Resized the bias tables of %s to other windows: %s. Expect to fine-tune.",
            weights.source,
            ", ".join(changes),
        )


def _fit_head(
    tensors: dict[str, Tensor], weights: Weights, model: Swin, classes: Sequence[str] | None
) -> None:
    same_count = weights.num_classes == model.num_classes
    rows: dict[int, int] = {}
    if classes is not None and weights.num_classes:
        held = classes_of(weights)
        # Numbers are positions, and say nothing about what a class is.
        places = {name: row for row, name in enumerate(held.names) if not name.isdigit()}
        rows = {ours: places[name] for ours, name in enumerate(classes) if name in places}
        if same_count and (held.names == tuple(classes) or not (rows or held.stated)):
            return
    elif same_count:
        return
    for leaf, fresh in model.head.state_dict().items():
        head = fresh.cpu().clone()
        if rows:
            head[list(rows)] = tensors[f"head.{leaf}"][list(rows.values())].to(head)
        tensors[f"head.{leaf}"] = head
    log.warning(
        "Starting a new head for %d classes, because %s has %s.%s",
        model.num_classes,
        weights.source,
        "other classes" if same_count else weights.num_classes or "no head",
        f" The {len(rows)} classes that both name keep their trained rows." if rows else "",
    )
