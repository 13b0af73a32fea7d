"""The whole config: each package's settings under its key, and the keys that commands share."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, PrivateAttr
from pydantic.fields import FieldInfo

from swinmesh.configs.command_keys import (
    AlignSettings,
    BenchSettings,
    EvalSettings,
    PlanSettings,
    PredictSettings,
    SweepSettings,
)
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.engine.settings import (
    EmaSettings,
    OptimSettings,
    Plugin,
    ScheduleSettings,
    TrainSettings,
)
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.settings import Settings
from swinmesh.swin.settings import ModelSettings


class RunSettings(Settings):
    dir: str = ""
    """Where the results go. By default, a folder in `runs/` named after the command."""
    accept: tuple[str, ...] = ()
    """Keys that may differ from the run being resumed, such as [train.epochs]; `dataset` stands
    for its files."""


class Config(Settings):
    seed: NonNegativeInt = 0
    """With the recipe, it decides the run."""
    nproc: PositiveInt = 1
    """Start this many ranks on this machine, through torchrun."""
    checkpoint: str | None = None
    """A run directory (its latest checkpoint), one checkpoint, a weights file or a hub name."""
    images: str | None = None
    """The image file or folder to classify."""
    out: str | None = None
    """The file to write."""
    format: Literal["safetensors", "timm", "torchvision", "official", "hf", "onnx"] = "safetensors"
    """The library to export for."""
    world_size: PositiveInt | None = None
    """The number of ranks to plan for. By default, `nproc`."""
    run: RunSettings
    model: ModelSettings
    data: DataSettings
    augment: AugmentSettings
    mixup: MixupSettings
    optim: OptimSettings
    schedule: ScheduleSettings
    train: TrainSettings
    ema: EmaSettings
    hooks: dict[str, Plugin | None] = {}  # noqa: RUF012
    """Your own hooks by name, each with a `_target_` and its arguments."""
    parallel: ParallelSettings
    eval: EvalSettings
    predict: PredictSettings
    sweep: SweepSettings
    align: AlignSettings
    plan: PlanSettings
    bench: BenchSettings

    _given: frozenset[str] = PrivateAttr(frozenset())

    @property
    def given(self) -> frozenset[str]:
        """The keys and groups that the command line set."""
        return self._given

    def plain(self) -> dict[str, Any]:
        """As nested dicts and lists."""
        return self.model_dump(mode="json", by_alias=True)


def sections() -> dict[str, type[Settings]]:
    kinds = {name: field.annotation for name, field in Config.model_fields.items()}
    return {n: k for n, k in kinds.items() if isinstance(k, type) and issubclass(k, Settings)}


def fields() -> dict[str, FieldInfo]:
    """Every declared key, dotted."""
    nested = sections()
    found = {name: field for name, field in Config.model_fields.items() if name not in nested}
    for section, kind in nested.items():
        found |= {f"{section}.{f.alias or name}": f for name, f in kind.model_fields.items()}
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def in_recipe(key: str) -> bool:
    """Whether a key decides the run, rather than where and how it is carried out."""
    section, _, name = key.partition(".")
    match section:
        case "train":
            return name in TrainSettings.RECIPE_KEYS
        case "data":
            return name not in DataSettings.LAYOUT_KEYS
        case "model":
            return name not in ("attention", "drop_mode", "kernels", "native_size")
    return section in (
        "seed",
        "experiment",
        "augment",
        "mixup",
        "optim",
        "schedule",
        "ema",
        "hooks",
    )
