"""The keys of `align`."""

from pydantic import PositiveFloat

from swinmesh.settings import Settings


class AlignSettings(Settings):
    tolerance: PositiveFloat | None = None
    """The largest gap that `align` accepts. By default, one that suits `train.precision`."""
