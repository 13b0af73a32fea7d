"""`swinmesh eval`: score weights on a validation split."""

from swinmesh.tools.eval.command import run

__all__ = ["run"]
