"""Errors that a user can mend, and the wording that they share."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """A mistake in a setting, a file or the environment.

    The command line prints the message alone, so it names the key or file and the way out.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence " Did you mean x?" for the nearest known word, or "" if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{needed_by} needs {module}, which could not be imported ({error}). "
            f"In your clone of swinmesh, run: pip install '.[{extra}]'"
        ) from error
