"""`swinmesh plan`"""

from swinmesh.tools.plan.command import run
from swinmesh.tools.plan.trace import Plan, make_plan

__all__ = ["Plan", "make_plan", "run"]
