"""Train Swin Transformers on one device or many, with the same run on every layout."""

from typing import TYPE_CHECKING

from swinmesh import old_paths
from swinmesh.lazy import exports

if TYPE_CHECKING:
    from swinmesh.errors import UserError
    from swinmesh.swin.weights.create import create_model
    from swinmesh.swin.weights.load import load_weights
    from swinmesh.tools.api import evaluate, train

__version__ = "0.1.0"
__all__ = ["UserError", "create_model", "evaluate", "load_weights", "train"]
__getattr__ = exports(
    __name__,
    UserError="errors",
    create_model="swin.weights.create",
    load_weights="swin.weights.load",
    train="tools.api",
    evaluate="tools.api",
    engine="",
    parallel="",
)
old_paths.install()
