"""The keys of `align`."""

from pydantic import NonNegativeFloat

from swinmesh.settings import Settings

TOLERANCES = {"fp64": 1e-8, "fp32": 1e-4, "fp16": 0.1, "bf16": 0.3}


class AlignSettings(Settings):
    tolerance: NonNegativeFloat | None = None
    """The largest relative gap that `align` accepts. By default, one that suits
    `train.precision`, such as 1e-8 for fp64."""
