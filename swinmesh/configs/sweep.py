"""The keys of `sweep`."""

from swinmesh.settings import Settings


class SweepSettings(Settings):
    pass
