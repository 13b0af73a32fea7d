"""The keys of `model`. Each size is a YAML file in `configs/model`."""

from importlib.resources import files
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, PositiveInt, ValidationError, model_validator

from swinmesh.errors import UserError, suggest
from swinmesh.settings import MOST_SIDE, Mark, Plugin, Role, Settings, not_valid

MOST_BLOCKS, MOST_PARAMETERS = 1000, 10**11

Recompute = Literal["none", "cheap", "full"]


class ModelSettings(Settings):
    name: Annotated[str, Role.FIXED]
    """The size's name, for logs and reports."""
    width: Annotated[PositiveInt, Role.FIXED]
    """Channels of the first stage; each later stage doubles them."""
    depths: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=16), Role.FIXED]
    """Blocks in each stage."""
    heads: Annotated[tuple[PositiveInt, ...], Role.FIXED]
    """Attention heads in each stage."""
    patch: Annotated[PositiveInt, Field(le=1024), Role.FIXED] = 4
    """Side of a patch, in pixels."""
    window: Annotated[PositiveInt, Field(le=MOST_SIDE), Role.FIXED] = 7
    """Side of an attention window, in tokens."""
    native_size: Annotated[PositiveInt, Field(le=MOST_SIDE), Role.EXECUTION] = 224
    """The image size that `data.image_size` defaults to."""
    drop_path: Annotated[float, Field(ge=0, lt=1)]
    """Drop-path rate of the last block; it rises linearly from 0 at the first."""
    drop_mode: Annotated[Literal["skip", "multiply"], Role.EXECUTION, Mark.PER_REPLICA] = "skip"
    """Leave dropped samples out of a branch, or multiply them by zero, which keeps shapes fixed."""
    kernels: Annotated[Literal["auto", "fused", "plain"], Role.EXECUTION, Mark.PER_HOST] = "auto"
    """Run each stock branch as one `fused` operator, or as `plain` modules. `auto` is `fused` on a
    CPU, and on a GPU whichever it measures to be right and faster."""
    attention: Annotated[
        Literal["auto", "sdpa", "matmul", "triton"], Role.EXECUTION, Mark.PER_HOST
    ] = "auto"
    """The attention back end. `auto` follows `model.kernels`. Any other is used as named, in the
    plain form unless it is the fused form's own: `matmul` on a CPU, `triton` on CUDA."""
    weights: Annotated[str | None, Mark.PATH] = None
    """Weights to start from: a file, a run directory, a checkpoint or a hub name."""
    modify: Plugin | None = None
    """A function from the built module to the module to train, named by `model.modify._target_`.
    The other keys under `model.modify` are its arguments."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if len(self.heads) != len(self.depths):
            raise ValueError(
                f"model.heads has {len(self.heads)} entries and model.depths {len(self.depths)}; "
                "give both one entry for each stage"
            )
        for stage, heads in enumerate(self.heads):
            if (self.width << stage) % heads:
                raise ValueError(
                    f"model.heads={list(self.heads)}: {heads} heads do not divide the "
                    f"{self.width << stage} channels of stage {stage + 1}"
                )
        return self

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if sum(self.depths) > MOST_BLOCKS:
            raise ValueError(f"model.depths={list(self.depths)} is over {MOST_BLOCKS:,} blocks")
        if self.rough_parameters > MOST_PARAMETERS:
            raise ValueError(
                f"model.width={self.width} with model.depths={list(self.depths)} is over "
                f"{MOST_PARAMETERS // 10**9} billion parameters"
            )
        return self

    @property
    def rough_parameters(self) -> int:
        """Those of the blocks' linear layers."""
        return sum(12 * (self.width << s) ** 2 * depth for s, depth in enumerate(self.depths))

    def grids(self, image_size: tuple[int, int]) -> list[tuple[int, int]]:
        """Height and width of each stage, in tokens."""
        height, width = (side // self.patch for side in image_size)
        if max(image_size) > MOST_SIDE:
            raise UserError(f"An image size of {list(image_size)} is over {MOST_SIDE:,} pixels.")
        if min(height, width) < 1:
            raise UserError(
                f"An image size of {image_size[0]} x {image_size[1]} is smaller than one patch; "
                f"use at least {self.patch} pixels a side."
            )
        return [(-(-height >> s), -(-width >> s)) for s in range(len(self.depths))]


def sizes() -> dict[str, dict[str, Any]]:
    """The shipped sizes by name."""
    folder = files("swinmesh") / "configs" / "model"
    found = [yaml.safe_load(file.read_text()) for file in folder.iterdir()]
    return {size["name"]: size for size in sorted(found, key=lambda size: size["name"])}


def named(name: str, **changes: Any) -> ModelSettings:
    """The settings of a shipped size, with `changes` applied."""
    known = sizes()
    if name not in known:
        raise UserError(
            f"There is no model {name!r}.{suggest(name, known)} The sizes are {', '.join(known)}."
        )
    return checked(known[name] | changes)


def checked(values: dict[str, Any]) -> ModelSettings:
    try:
        return ModelSettings(**values)
    except ValidationError as error:
        problems = error.errors()
    place = problems[0]["loc"][:1]
    key = "".join(map(str, place))
    if problems[0]["type"] == "extra_forbidden":
        raise UserError(f"A model has no {key}.{suggest(key, ModelSettings.model_fields)}")
    raise UserError(not_valid(key, [p for p in problems if p["loc"][:1] == place]))
