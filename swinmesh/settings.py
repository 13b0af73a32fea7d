"""The base of every group of settings.

Each package declares its own keys in a `settings` module that imports no torch. The same classes
are the arguments of its parts, the schema of the config and the source of `--help`.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Typed, checked and immutable. The string under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
