"""The training loop and its parts."""

from typing import TYPE_CHECKING

from swinmesh.runtime.startup import exports

if TYPE_CHECKING:
    from swinmesh.engine.hooks.base import Hook
    from swinmesh.engine.hooks.trackers import MLflow, WandB
    from swinmesh.engine.lamb import Lamb
    from swinmesh.engine.metrics import Metric
    from swinmesh.engine.tasks.base import Task
    from swinmesh.engine.tasks.classify import Classify
    from swinmesh.engine.tasks.distill import Distill
    from swinmesh.engine.tasks.multilabel import Multilabel
    from swinmesh.engine.tasks.regress import Regress
    from swinmesh.engine.tasks.simmim import SimMIM

__all__ = [
    "Classify",
    "Distill",
    "Hook",
    "Lamb",
    "MLflow",
    "Metric",
    "Multilabel",
    "Regress",
    "SimMIM",
    "Task",
    "WandB",
]
__getattr__ = exports(
    __name__,
    Classify="tasks.classify",
    Distill="tasks.distill",
    Hook="hooks.base",
    Lamb="lamb",
    MLflow="hooks.trackers",
    Metric="metrics",
    Multilabel="tasks.multilabel",
    Regress="tasks.regress",
    SimMIM="tasks.simmim",
    Task="tasks.base",
    WandB="hooks.trackers",
)
