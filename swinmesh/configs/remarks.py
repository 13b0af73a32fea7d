"""Warnings about what the user has set in vain."""

from collections.abc import Collection, Iterator, Sequence

from swinmesh.configs.hydra_keys import is_sweep_key
from swinmesh.configs.overrides import Override, is_literal
from swinmesh.configs.schema import fields, read_by, sections
from swinmesh.errors import first_few
from swinmesh.stored_config import RENAMED
from swinmesh.text import shell


def about(typed: Sequence[Override], from_files: Collection[str], command: str) -> Iterator[str]:
    """A recipe's file is bound to have keys that only training reads, so those pass."""
    keys = [RENAMED.get(override.key, override.key) for override in typed]
    of_hydra = {key for key in [*keys, *from_files] if key.startswith(("hydra.", "hydra/"))}
    of_hydra -= {"hydra.run.dir"} | ({"hydra.searchpath"} & set(keys))
    if ignored := sorted(key for key in of_hydra if not is_sweep_key(key)):
        yield (
            f"swinmesh does not read {first_few(ignored, 20)}. It follows hydra.run.dir, and in a "
            "sweep hydra.sweep.dir, the launcher and the sweeper."
        )
    if command != "sweep" and (of_sweep := [key for key in keys if is_sweep_key(key)]):
        yield f"{command} does not read {first_few(of_sweep, 20)}. Only `swinmesh sweep` does."
    keys = ["run.dir" if key == "hydra.run.dir" else key for key in keys]
    if unread := [key for key in dict.fromkeys(keys) if _is_unread(key, command)]:
        yield (
            f"{command} does not read {first_few(unread, 20)}. "
            f"`swinmesh {command} --help` lists the keys that it does."
        )
    for _, key, value in filter(is_literal, typed):
        quoted = shell(f'{key}="{value}"')
        yield f"{key}={value} is taken as typed. For Hydra to fill it in, write {quoted}."


def _is_unread(key: str, command: str) -> bool:
    if key in sections():  # A group.
        return not any(command in read_by(k) for k in fields() if k.startswith(f"{key}."))
    return bool(read_by(key)) and command not in read_by(key)
