"""Filling a model with anyone's Swin weights, adapted to its window, bands and classes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from swinmesh.runtime.errors import UserError, first_few
from swinmesh.swin import edits
from swinmesh.swin.geometry import Size
from swinmesh.swin.model import Backbone, Swin, resize_grid
from swinmesh.swin.weights import fidelity, simmim
from swinmesh.swin.weights.class_names import IMAGENET_22K, are_numbers, known_classes, with_1k_head
from swinmesh.swin.weights.key_names import from_naming, to_naming
from swinmesh.swin.weights.shapes import check_fit, held_windows, position_grid
from swinmesh.swin.weights.sources import Source, Weights, open_weights

log = logging.getLogger(__name__)


def load_weights(
    model: nn.Module,
    source: Source | Weights,
    *,
    ema: bool = False,
    classes: Sequence[str] | None = None,
    prefix: str | None = None,
) -> None:
    """Fill a model from `create_model` from a path, a state dict or a hub name.

    The key names are detected. Bias tables are resized to the model's windows, RGB weights are
    adapted to its bands, and with another class count the model keeps its own head. Any other
    misfit raises `UserError`, and changes nothing. `ema` takes the source's averaged weights. With
    `classes`, the names of the model's outputs, each output takes the source's row of the same
    name, if the source has one. `prefix` chooses among several Swins in one source.
    """
    swin = _unwrapped(model)
    if classes is not None and len(classes) != swin.num_classes:
        raise UserError(f"classes has {len(classes)} names, the model {swin.num_classes} outputs.")
    weights = source if isinstance(source, Weights) else open_weights(source, ema, prefix)
    copy_into(model, weights, classes)
    if not weights.metadata.edits:
        fine_tuning = classes is not None and len(classes) != weights.num_classes
        fidelity.report(weights, swin, fine_tuning, knows_windows=False)


def copy_into(whole: nn.Module, weights: Weights, classes: Sequence[str] | None = None) -> None:
    """Check and adapt the tensors, and load them. `fidelity` says whether that is all it takes."""
    model = _unwrapped(whole)
    if weights.metadata.edits:
        _load_edited(whole, weights, classes)
        model.set_units(weights.metadata.units)
    else:
        _load_stock(model, weights, classes)
    model.loaded_from = replace(weights, tensors={}, derived={}, decoder={})


def _load_stock(model: Swin, weights: Weights, classes: Sequence[str] | None) -> None:
    # A backbone has no use for the layers after its last feature map, and a source may lack them.
    unused = _unused_layers(model) if isinstance(model, Backbone) else {}
    stand_ins = to_naming(unused, model.settings, weights.naming)
    weights = replace(weights, tensors=stand_ins | weights.tensors)
    check_fit(weights, model.settings)
    is_22k = weights.num_classes == IMAGENET_22K and known_classes(weights).is_22k
    if is_22k and model.num_classes == 1000 and are_numbers(classes or ()):
        weights = with_1k_head(weights)
    tensors = from_naming(weights.tensors, model.settings, weights.naming)
    _fit_bands(tensors, weights, model.settings.in_chans)
    if model.settings.version == 1:
        _fit_tables(tensors, weights, model)
    if model.settings.absolute_position:
        _fit_positions(tensors, weights, model)
    rows = _fit_head(tensors, weights, model, classes) if model.num_classes else {}
    if model.settings.decoder:
        tensors |= _fit_decoder(weights, model)
    unwanted = {*unused, "head.weight", "head.bias"} - model.state_dict().keys()
    model.load_state_dict({name: t for name, t in tensors.items() if name not in unwanted})
    if rows and weights.metadata.units:
        units = torch.tensor([[0.0], [1.0]], dtype=torch.float64).repeat(1, model.num_classes)
        units[:, list(rows)] = units.new_tensor(weights.metadata.units)[:, list(rows.values())]
        model.set_units(units)
    log.info("Loaded %s (%s key names).", weights.source, weights.naming)
    if note := fidelity.mask_difference(weights.naming, model):
        log.info(note)


def _unused_layers(model: Backbone) -> dict[str, Tensor]:
    """Zeros for the tensors of a whole Swin that the backbone was built without."""
    with torch.device("meta"):
        whole = Swin(model.settings, model.image_size, 0, model.recompute).state_dict()
        own = Backbone(model.settings, model.image_size, model.out_indices, model.recompute)
    return {name: torch.zeros(whole[name].shape) for name in whole.keys() - own.state_dict()}


def resize_table(table: Tensor, old: Size, new: Size) -> Tensor:
    """[offsets, heads] Resample a bias table to another window, as the official repo does."""
    grid = table.reshape(2 * old[0] - 1, 2 * old[1] - 1, -1)
    return resize_grid(grid, (2 * new[0] - 1, 2 * new[1] - 1)).flatten(0, 1)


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
    """Load a changed model's weights. A user's layers cannot be adapted, so all must match."""
    if mismatch := edits.mismatch(weights.metadata.edits, edits.edits_of(model)):
        raise UserError(
            f"{weights.source} holds a changed model, and this is another: {mismatch}. Make the "
            "same change, in a function that you give as model.modify._target_ or as model=."
        )
    prefix, swin = edits.find_swin(model)
    own = dict(model.named_parameters()) | edits.users_buffers(model)
    held = {name: tensor.shape for name, tensor in weights.tensors.items()}
    if weights.metadata.problem == "simmim" and not swin.settings.decoder:  # It starts a new head.
        own = {name: t for name, t in own.items() if not name.startswith(f"{prefix}head.")}
        held = {n: shape for n, shape in held.items() if n.removeprefix(prefix) not in simmim.NAMES}
    elif classes is not None and tuple(classes) != weights.metadata.classes:
        raise UserError(
            f"{weights.source} holds a changed model, whose head cannot be fitted to other classes."
        )
    if differing := [n for n in own | held if n not in own or own[n].shape != held.get(n)]:
        raise UserError(
            f"{weights.source} holds a changed model, which cannot be fitted to other sizes, "
            f"windows or classes. These tensors differ: {first_few(differing)}."
        )
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(weights.tensors[name])
    log.info("Loaded %s.", weights.source)


def _fit_bands(tensors: dict[str, Tensor], weights: Weights, bands: int) -> None:
    """timm's rule: one band takes the sum of R, G and B, and more take them in turn."""
    kernel = tensors["embed.proj.weight"]
    if (held := kernel.shape[1]) == bands:
        return
    if held != 3 or weights.metadata.preprocessing.get("read_as") == "bands":
        raise UserError(
            f"{weights.source} takes {held} bands, and the model {bands}. Only RGB weights adapt "
            f"to another count. Choose the {held} that they were trained on, with data.bands."
        )
    kernel = kernel.double()
    tensors["embed.proj.weight"] = (
        kernel.sum(1, keepdim=True)
        if bands == 1
        else kernel[:, torch.arange(bands) % 3] * 3 / bands
    )
    log.info(f"Adapted the patch embedding of {weights.source} from 3 bands to {bands}.")


def _fit_tables(tensors: dict[str, Tensor], weights: Weights, model: Swin) -> None:
    held = held_windows(weights, model.settings, model.windows)
    resize = simmim.resize_table if weights.metadata.problem == "simmim" else resize_table
    changes = []
    for stage, (old, new) in enumerate(zip(held, model.windows, strict=True)):
        if old != new:
            changes.append(f"stage {stage + 1} from {old[0]}x{old[1]} to {new[0]}x{new[1]}")
            for block in range(model.settings.depths[stage]):
                name = f"stages.{stage}.blocks.{block}.attn.table"
                tensors[name] = resize(tensors[name], old, new)
    if changes:
        log.info(f"Resized the bias tables of {weights.source}: {', '.join(changes)}.")


def _fit_positions(tensors: dict[str, Tensor], weights: Weights, model: Swin) -> None:
    held, (*own, width) = tensors["embed.position"], model.embed.position.shape
    grid = position_grid(weights) or (own[0], own[1])
    if weights.naming != "swinmesh" and held.ndim == 4:
        held = held.movedim(1, -1)
    if held.numel() != grid[0] * grid[1] * width or held.shape[-1] != width:
        raise UserError(
            f"The absolute positions of {weights.source} are misshapen: {list(held.shape)} is "
            f"neither square nor the model's {own[0]} x {own[1]} tokens of {width} channels."
        )
    tensors["embed.position"] = held = held.reshape(*grid, width)
    if list(grid) != own:
        tensors["embed.position"] = resize_grid(held, (own[0], own[1]))
        log.info(
            f"Resized the absolute positions of {weights.source} from {grid[0]}x{grid[1]} to "
            f"{own[0]}x{own[1]}."
        )


def _fit_decoder(weights: Weights, model: Swin) -> dict[str, Tensor]:
    """The source's mask token and decoder, or the model's own if it has none for these bands."""
    if simmim.fits(weights.decoder, model):
        return weights.decoder
    log.info(f"Starting a new decoder, because {weights.source} has none that fits.")
    return {name: model.get_parameter(name).detach() for name in simmim.NAMES}


def _fit_head(
    tensors: dict[str, Tensor], weights: Weights, model: Swin, classes: Sequence[str] | None
) -> dict[int, int]:
    """Returns the source's row for each of the model's that takes one."""
    same_count = weights.num_classes == model.num_classes
    rows, every = dict[int, int](), {row: row for row in range(model.num_classes)}
    if classes is not None and weights.num_classes:
        held = known_classes(weights)
        # Numeric names are only indices, so they cannot be matched by name.
        places = {name: row for name, row in held.rows().items() if not name.isdigit()}
        rows = {ours: places[name] for ours, name in enumerate(classes) if name in places}
        if same_count and (held.names == tuple(classes) or not (rows or held.stated)):
            return every
    elif same_count:
        return every
    for leaf, fresh in model.head.state_dict().items():
        head = fresh.cpu().clone()
        if rows:
            head[list(rows)] = tensors[f"head.{leaf}"][list(rows.values())].to(head)
        tensors[f"head.{leaf}"] = head
    if len(rows) == model.num_classes:
        log.info(f"Each of the {len(rows)} classes keeps its trained row of {weights.source}.")
        return rows
    log.info(
        "Starting a new head for %d classes, because %s has %s.%s",
        model.num_classes,
        weights.source,
        "other classes" if same_count else weights.num_classes or "no head that can be loaded",
        f" The {len(rows)} classes that both name keep their trained rows." if rows else "",
    )
    return rows
