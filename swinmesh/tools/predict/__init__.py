"""`swinmesh predict`"""

from swinmesh.tools.predict.command import run

__all__ = ["run"]
