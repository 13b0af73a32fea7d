"""Finding what a `_target_` names, and naming an object as a `_target_` would."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

from swinmesh.errors import UserError, first_few, suggest
from swinmesh.settings import Plugin

log = logging.getLogger(__name__)

_OPAQUE = "<from Python: "
_CONSTANTS = bool, int, float, str, tuple


def resolve(plugin: Plugin, section: str) -> Callable[..., Any]:
    """Import what `_target_` names, and check that it accepts the section's other keys."""
    if lost := [key for key, value in plugin.options.items() if _OPAQUE in str(value)]:
        raise UserError(f"{section}.{lost[0]} stands for a Python object. Pass {section} again.")
    try:
        found = resolve_name(plugin.target)
        accepted = inspect.signature(found).parameters
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{section}._target_={plugin.target} is not a class or function that can be imported "
            f"({error}). Write module.name, with the module installed or in the current folder."
        ) from None
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        known = [f"{section}.{key}" for key in [*type(plugin).model_fields, *accepted]]
        for key in plugin.options.keys() - accepted.keys():
            raise UserError(
                f"There is no key {section}.{key} for {plugin.target}."
                f"{suggest(f'{section}.{key}', known)} `--help` lists the keys."
            )
    return found


def function(plugin: Plugin, section: str) -> Callable[..., Any]:
    """A function with the section's other keys bound, or a class's instance made with them."""
    found: Any = resolve(plugin, section)
    if not isinstance(found, type):
        return partial(found, **plugin.options)
    try:
        return found(**plugin.options)
    except (TypeError, ValueError) as error:
        raise UserError(f"{section}._target_={plugin.target} refuses its keys: {error}") from None


def describe(thing: Any) -> dict[str, Any]:
    """The keys that stand for a function or an object in a run's config.

    An object's arguments are the attributes that are named after its constructors' parameters.
    A value that a config cannot store is recorded as a placeholder, which `resolve` refuses.
    """
    if isinstance(thing, partial):
        keys = describe(thing.func) | {k: _as_key(v) for k, v in thing.keywords.items()}
        return keys | ({"bound": _opaque(_as_key(thing.args))} if thing.args else {})
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    keys = {"_target_": f"{named.__module__}.{named.__qualname__}"}
    if inspect.ismethod(thing):
        return keys | {"bound": _opaque(_arguments(thing.__self__))}
    if inspect.isfunction(thing):
        cells = inspect.getclosurevars(thing).nonlocals
        return keys | {k: _as_key(v) for k, v in cells.items() if isinstance(v, _CONSTANTS)}
    return keys if named is thing else keys | _arguments(thing)


def _arguments(thing: object) -> dict[str, Any]:
    held, found, missing = getattr(thing, "__dict__", {}), {}, []
    for kind in type(thing).__mro__:
        if not inspect.isfunction(constructor := vars(kind).get("__init__")):
            continue
        for name, parameter in list(inspect.signature(constructor).parameters.items())[1:]:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if name not in held and f"_{name}" not in held:
                missing += [] if hasattr(thing, name) else [name]
            elif (value := held.get(name, held.get(f"_{name}"))) is not None:
                found[name] = _as_key(value)
            elif parameter.default is not None:
                found[name] = None
    if missing:
        log.warning(
            f"{type(thing).__name__} keeps no attribute named {first_few(missing)}, so the run "
            "cannot record that argument, and a resume will not notice another value."
        )
    return found | {name: _opaque("unknown") for name in missing}


def _as_key(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else _opaque(value)
    if isinstance(value, Mapping):
        items = {key: _as_key(item) for key, item in value.items()}
        return items if all(isinstance(key, str) for key in items) else _opaque(items)
    if isinstance(value, Sequence):
        return [_as_key(item) for item in value]
    return _opaque(getattr(value, "__qualname__", type(value).__name__))


def _opaque(what: object) -> str:
    return f"{_OPAQUE}{what}>"
