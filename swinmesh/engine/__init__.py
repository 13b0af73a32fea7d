"""The training loop and its parts."""

from typing import TYPE_CHECKING

from swinmesh.lazy import exports

if TYPE_CHECKING:
    from swinmesh.engine.hooks.base import Hook
    from swinmesh.engine.lamb import Lamb

__all__ = ["Hook", "Lamb"]
__getattr__ = exports(__name__, Hook="hooks.base", Lamb="lamb")
