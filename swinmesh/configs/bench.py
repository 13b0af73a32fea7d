"""The keys of `bench`."""

from swinmesh.settings import Settings


class BenchSettings(Settings):
    pass
