"""The command line."""

from swinmesh.tools.cli.dispatch import main

__all__ = ["main"]
