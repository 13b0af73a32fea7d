"""The base of every group of settings.

Each package declares its own keys in a `settings` module that imports no torch. The same classes
are the arguments of its parts, the schema of the config and the source of `--help`.
"""

from enum import Enum, auto
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


class Role(Enum):
    """What a key means to a run. Mark it in `Annotated`, on a key or for a whole section."""

    FIXED = auto()
    """Part of the recipe, and saved tensors depend on it: not even `run.accept` changes it."""
    RECIPE = auto()
    """With the seed, it decides the run. A resume under another value needs `run.accept`."""
    ARITHMETIC = auto()
    """It shows in the pixels or the rounding. A resume may change it, with a warning."""
    EXECUTION = auto()
    """Where and how the run is carried out, or a key of another command."""


class ReadBy:
    """The commands that read a key, marked as its `Role` is. On a key, it adds to the section's."""

    def __init__(self, *commands: str) -> None:
        self.commands = frozenset(commands)


class Settings(BaseModel):
    """Typed, checked and immutable. The string under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Plugin(Settings):
    """A class or function by name. Keys that are not declared are its arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")
    """The import path of the class."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
