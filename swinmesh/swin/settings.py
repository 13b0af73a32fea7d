"""The keys of `model`. Each size is a YAML file in `configs/model`."""

from collections.abc import Sequence
from importlib.resources import files
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple, Self

import yaml
from pydantic import Field, PositiveInt, ValidationError, model_validator

from swinmesh.runtime.errors import UserError, suggest
from swinmesh.runtime.settings import MOST_SIDE, Mark, Plugin, Role, Settings, not_valid

MOST_BLOCKS, MOST_PARAMETERS = 1000, 10**11

Recompute = Literal["none", "cheap", "full"]
Side = Annotated[PositiveInt, Field(le=MOST_SIDE)]
Size = tuple[int, int]


def block_weights(width: int, hidden: int) -> int:
    """Those of a block's linear layers: qkv, the projection, and the MLP's two."""
    return 4 * width**2 + 2 * width * hidden


class ModelSettings(Settings):
    name: Annotated[str, Role.FIXED]
    """The size's name, for logs and reports."""
    version: Annotated[Literal[1, 2], Role.FIXED] = 1
    """Swin V1 or V2."""
    width: Annotated[PositiveInt, Role.FIXED]
    """Channels of the first stage; each later stage doubles them."""
    depths: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=16), Role.FIXED]
    """Blocks in each stage."""
    heads: Annotated[tuple[PositiveInt, ...], Role.FIXED]
    """Attention heads in each stage."""
    in_chans: Annotated[PositiveInt, Field(le=4096), Role.FIXED] = 3
    """Bands of an image. By default, as many as the data has."""
    patch: Annotated[PositiveInt, Field(le=1024), Role.FIXED] = 4
    """Side of a patch, in pixels."""
    window: Annotated[Side | tuple[Side, ...], Role.FIXED] = 7
    """Side of an attention window, in tokens; or one for each stage."""
    pretrained_window: Annotated[Side | tuple[Side, ...] | None, Role.FIXED] = None
    """For V2, the window that the weights were first trained with; or one for each stage. By
    default, each stage's own."""
    mlp_ratio: Annotated[float, Field(gt=0, le=1024), Role.FIXED] = 4.0
    """The MLP's hidden channels, as a multiple of the stage's."""
    absolute_position: Annotated[bool, Role.FIXED] = False
    """Add a learnt embedding of its position to each patch."""
    decoder: Annotated[Literal["pixels"] | None, Role.FIXED] = None
    """A head that gives an image, in place of the classifier. `task=simmim` sets it."""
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
    def _stages_fit(self) -> Self:
        for key in ("heads", "window", "pretrained_window"):
            if isinstance(entries := getattr(self, key), tuple) and len(entries) != len(
                self.depths
            ):
                raise ValueError(
                    f"model.{key} has {len(entries)} entries and model.depths {len(self.depths)}; "
                    "give both one entry for each stage"
                )
        if self.pretrained_window and self.version == 1:
            raise ValueError("model.pretrained_window is for V2; V1's bias tables are resized")
        if self.mlp_ratio * self.width < 1:
            raise ValueError(f"model.mlp_ratio={self.mlp_ratio} leaves the MLP no channel")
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
        return sum(
            depth * block_weights(self.width << stage, self.hidden(stage))
            for stage, depth in enumerate(self.depths)
        )

    @property
    def stride(self) -> int:
        """The side of what a token of the last stage covers, in pixels."""
        return self.patch << (len(self.depths) - 1)

    def hidden(self, stage: int) -> int:
        """The channels of a stage's MLPs."""
        return int((self.width << stage) * self.mlp_ratio)

    def per_stage(self, value: int | tuple[int, ...]) -> tuple[int, ...]:
        return (value,) * len(self.depths) if isinstance(value, int) else value

    def windows(self, image_size: Size) -> tuple[Size, ...]:
        """Each stage's window. A stage that is smaller than its window shrinks it."""
        stages = zip(self.grids(image_size), self.per_stage(self.window), strict=True)
        return tuple((min(height, side), min(width, side)) for (height, width), side in stages)

    def pretrained_windows(self, image_size: Size) -> tuple[Size, ...] | None:
        """For V2, the window by which each stage scales its offsets; None for V1."""
        if self.pretrained_window:
            return tuple((side, side) for side in self.per_stage(self.pretrained_window))
        return self.windows(image_size) if self.version == 2 else None

    def grids(self, image_size: Size) -> list[Size]:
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


class Resolution(NamedTuple):
    """An image size, and a model's settings with the window that goes with it."""

    size: Size
    settings: ModelSettings

    @property
    def windows(self) -> tuple[Size, ...]:
        return self.settings.windows(self.size)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image, as the model takes it."""
        return self.settings.in_chans, *self.size

    @property
    def image_size(self) -> int | list[int]:
        """As `data.image_size` has it."""
        return self.size[0] if self.size[0] == self.size[1] else list(self.size)

    def saved(self) -> dict[str, Any]:
        return {"size": self.size, "window": self.settings.window}

    @classmethod
    def of(cls, settings: ModelSettings, size: Size, window: int | tuple[int, ...]) -> Self:
        return cls(size, settings.model_copy(update={"window": window}))

    def __str__(self) -> str:
        window = self.settings.window
        sides = " x ".join(map(str, dict.fromkeys(self.size)))
        return f"{sides} px, window {window if isinstance(window, int) else list(window)}"


def as_size(size: int | Sequence[int]) -> Size:
    """Height and width, from a value of `data.image_size`."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def check_classes(num_classes: object) -> None:
    if not isinstance(num_classes, Integral) or int(num_classes) < 0:
        raise UserError(f"num_classes must be 0 or more, not {num_classes!r}.")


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
