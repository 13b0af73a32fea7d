"""Finding what a `_target_` names, and naming an object as a `_target_` would."""

import inspect
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from swinmesh.errors import UserError, suggest
from swinmesh.settings import Plugin


def resolve(plugin: Plugin, section: str) -> Callable[..., Any]:
    """What `_target_` names, once it is known to take the section's other keys."""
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

    An object's arguments are the attributes that are named after its constructor's parameters.
    """
    arguments: dict[str, Any] = {}
    if isinstance(thing, partial):
        arguments, thing = thing.keywords, thing.func
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    if named is not thing and not inspect.isbuiltin(thing):
        wanted = inspect.signature(named.__init__).parameters
        arguments = {k: v for k, v in vars(thing).items() if k in wanted} | arguments
    values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in arguments.items()}
    plain = {key: value for key, value in values.items() if value is not None and _is_plain(value)}
    return {"_target_": f"{named.__module__}.{named.__qualname__}"} | plain


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)
