"""The keys of `sweep`."""

from pydantic import PositiveInt

from swinmesh.settings import Settings


class SweepSettings(Settings):
    jobs: PositiveInt | None = None
    """The most trials that run at once. By default, as many as find GPUs of their own, or one
    on a CPU."""
