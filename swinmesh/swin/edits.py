"""A model that a user has changed: making it, and saying how it differs from the stock one."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from swinmesh.runtime import plugins, randomness
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.settings import Plugin
from swinmesh.swin import stock
from swinmesh.swin.model import UNITS, Swin

Modify = Callable[[Swin], nn.Module | None]
Structure = dict[str, str]
"""A description of each layer, by its name in the Swin. Layers around the Swin start with
`OUTSIDE`."""

OUTSIDE = "outside:"
REMOVED = "removed"
HOOKED = " with a hook"


def find_swin(module: nn.Module) -> tuple[str, Swin]:
    """The Swin that `module` is or wraps, and what the names of its parameters start with."""
    found = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, Swin)]
    if len(found) != 1:
        raise UserError(
            f"The model is a {type(module).__name__} with {len(found)} Swins in it. It must be one "
            "from create_model, changed as you like, or a module around one."
        )
    if type(module).__name__ in ("OptimizedModule", "DistributedDataParallel"):
        raise UserError(
            "The model is already compiled or distributed. Pass the module inside it, and leave "
            "that to train.compile and the parallel keys."
        )
    name, swin = found[0]
    return (f"{name}." if name else ""), swin


@contextmanager
def handing(swin: Swin, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Inside this, the Swin gets further `inputs`, of which a module around it knows nothing."""
    calls = []

    def add(_: nn.Module, args: Any, keywords: dict[str, Any]) -> Any:
        calls.append(True)
        return args, keywords | dict(inputs)

    with swin.register_forward_pre_hook(add, with_kwargs=True) if inputs else nullcontext():
        yield
    if inputs and not calls:
        raise UserError(
            f"The task gives the Swin {first_few(inputs)}, so the module around it must call the "
            "Swin itself, as in self.swin(images), and not its methods."
        )


def name_in_swin(name: str, prefix: str) -> str:
    """Convert a name in the outer module, whose Swin is at `prefix`, to a name in the Swin."""
    return name.removeprefix(prefix) if name.startswith(prefix) else OUTSIDE + name


def named(plugin: Plugin) -> Modify:
    """The callable that `model.modify` names. A module class is called with the Swin to wrap."""
    found = plugins.resolve(plugin, "model.modify")
    if isinstance(found, type) and issubclass(found, nn.Module):
        return partial(found, **plugin.options)
    return plugins.function(plugin, "model.modify")


def apply(swin: Swin, seed: int, *changes: Modify | None) -> nn.Module:
    """The module to train. New layers draw their weights from `seed`, the same on every rank."""
    classes, model = swin.num_classes, None
    for modify in filter(None, changes):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(randomness.bits(seed, "modify")))
            model = modify(swin)
    swin.num_classes = classes  # The dataset's class count, even if the user replaced the head.
    if model is None:
        return swin
    if not isinstance(model, nn.Module):
        raise UserError(
            f"model.modify returned a {type(model).__name__}. Return the module to train."
        )
    find_swin(model)
    return model


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """By their names in a `Structure`."""
    prefix, swin = find_swin(module)
    found: dict[str, nn.Module] = dict(swin.named_modules(remove_duplicate=False))
    for name, layer in module.named_modules(remove_duplicate=False):
        if not f"{name}.".startswith(prefix):
            found[OUTSIDE + name] = layer
    return found


def structure(module: nn.Module, *, hooks: bool = True) -> Structure:
    return {name: _describe(layer, hooks) for name, layer in layers(module).items()}


def _describe(layer: nn.Module, hooks: bool) -> str:
    kind = type(layer)
    # A third-party repr may hold values that change, and dropout rates do not affect evaluation.
    if kind.__module__.startswith("torch.nn.") and "Dropout" not in kind.__name__:
        details = [layer.extra_repr()]
    else:
        details = [f"{name}{list(p.shape)}" for name, p in layer.named_parameters(recurse=False)]
    words = f"{kind.__name__}({', '.join(details)})"
    if not kind.__module__.startswith(("torch.", "swinmesh.")):
        words += " of your own"  # It may have the name of one of ours.
    if "forward" in vars(layer):
        words += " with another forward"
    if hooks and stock.has_forward_hooks(layer):
        words += HOOKED
    return words


def changes(before: Structure, now: Structure) -> Structure:
    """The layers that differ, as they are now."""
    return {n: now.get(n, REMOVED) for n in before | now if before.get(n) != now.get(n)}


def edits_of(module: nn.Module) -> Structure:
    """How a whole, unsharded model differs from what its settings build."""
    return changes(structure(_as_built(find_swin(module)[1])), structure(module))


def stock_parameters(swin: Swin) -> set[str]:
    """The names of the parameters that its settings build, in layers that are still our kind."""
    kinds = {name: type(layer) for name, layer in swin.named_modules()}
    return {
        name
        for place, layer in _as_built(swin).named_modules()
        if kinds.get(place) is type(layer)
        for name, _ in layer.named_parameters(place, recurse=False)
    }


def _as_built(swin: Swin) -> Swin:
    with torch.device("meta"):
        return Swin(swin.settings, swin.image_size, swin.num_classes, swin.recompute)


def in_words(edits: Structure) -> str:
    return first_few((f"{_name(name)} is {what}" for name, what in edits.items()), 3)


def mismatch(was: Mapping[str, str], now: Mapping[str, str]) -> str:
    """In words, where two sets of edits differ; "" if nowhere."""
    differing = (name for name in {**was, **now} if was.get(name) != now.get(name))
    return first_few(
        (f"{_name(n)} was {was.get(n, 'stock')} and is {now.get(n, 'stock')}" for n in differing), 3
    )


def _name(name: str) -> str:
    return "the outer module" if name == OUTSIDE else name.removeprefix(OUTSIDE) or "the Swin"


def digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """A hash of the tensors' values, cast to fp32."""
    hashed = hashlib.sha256()
    for name in sorted(tensors):
        hashed.update(tensors[name].detach().cpu().float().contiguous().numpy().data)
    return hashed.hexdigest()[:32]


def users_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The saved buffers that a user has added, and that a forward pass may change."""
    return {name: tensor for name, tensor in saved_buffers(module).items() if not is_units(name)}


def is_units(name: str) -> bool:
    return name.rpartition(".")[2] == UNITS


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a checkpoint. A stock classifier has none."""
    buffers = dict(module.named_buffers())
    return (
        {name: buffers[name] for name in module.state_dict() if name in buffers} if buffers else {}
    )
