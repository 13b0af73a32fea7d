"""The whole config: each package's settings under its key, and the commands' own keys."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, PrivateAttr
from pydantic.fields import FieldInfo

from swinmesh.configs.hydra_keys import HydraKeys
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.engine.settings import (
    CurriculumSettings,
    EmaSettings,
    OptimSettings,
    ScheduleSettings,
    TaskSettings,
    TrainSettings,
)
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.runtime import ranks
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.heartbeat import Watch
from swinmesh.runtime.settings import Mark, Plugin, ReadBy, Role, Settings
from swinmesh.swin.settings import ModelSettings, Resolution

TRAINS = ("train", "sweep")
FRAMING_AND_COLOUR = "mean", "std", "crop_mode", "crop_pct"
OF_BANDS = "bands", "band_axis", "nodata", "value_range"
"""The keys of `data` that a run takes over from initial weights that were trained on bands."""
_OF_THE_IMAGES = "holdout", "holdout_seed", "read_as", "value_type"
SETTLED = tuple(f"data.{key}" for key in (*FRAMING_AND_COLOUR, *_OF_THE_IMAGES, *OF_BANDS))
"""Keys whose defaults follow from the initial weights or the images, as a run starts."""
FITTED = "model.in_chans", "augment.rand_ops"
"""Keys whose defaults follow from those, in `Config.fitted`."""
SPLIT_RULES = "data.holdout_when", "data.copies"
"""Keys that a stored run may have had other defaults for."""


class RunSettings(Settings):
    dir: Annotated[
        str, Mark.PATH, ReadBy("eval", "predict", "align", "bench", "check-data", "report")
    ] = ""
    """Where the results go. By default, a folder in `runs/` named after the command."""
    accept: tuple[str, ...] = ()
    """Keys that may differ from the run being resumed, such as [train.epochs]; `dataset` stands
    for its files, `initial_weights` for the content of model.weights, and `code` for your own."""
    unset: tuple[str, ...] = ()
    """Keys that count as left to their defaults, though a config file has values for them. A sweep
    writes it for its trials."""


class EvalSettings(Settings):
    ema: Annotated[bool, ReadBy("predict", "export")] = False
    """Take the checkpoint's EMA weights. `predict` and `export` follow this key too."""
    split: Literal["val", "test"] = "val"
    """The split to score. A run's test result goes into its own folder, unless run.dir is set."""
    restrict_classes: bool | None = None
    """Let only the classes that the split has compete. By default, on for ImageNet-A and -R."""
    all_checkpoints: bool = False
    """Score every checkpoint of the run, into one table and `checkpoints.csv`."""
    by_position: bool = False
    """Pair the data's classes with the head's rows in order, whatever their names."""
    class_order: Literal["text", "natural"] | None = None
    """The order of the rows of a head without names: as torchvision and the official repo sort
    folders (text: 1, 10, 2), or as timm does (natural: 1, 2, 10). Needed where the two differ."""
    every_image: bool = False
    """Vouch that the weights saw none of these images: hold none out, and look for no copies."""
    per_class: bool = False
    """Write each class's accuracy to `per_class.csv`. multilabel and regress always write one."""
    confusion: bool = False
    """Plot the confusion matrix in `confusion.png`, with its counts in `confusion.csv`."""
    predictions: bool = False
    """Write each image's label and prediction to `predictions.csv`."""


class PredictSettings(Settings):
    top: PositiveInt = 5
    """How many classes to print for each image."""
    jsonl: bool = False
    """Print one JSON object per image. `out=FILE.jsonl` writes the same lines to a file."""
    embeddings: bool = False
    """Print JSON lines, with each image's pooled features. Weights without a head will do."""
    heatmap: bool = False
    """Draw the likeliest class's activation map over each image, into `run.dir`."""


class SweepSettings(Settings):
    jobs: PositiveInt | None = None
    """The most trials that run at once. By default, as many as find GPUs of their own, or one
    on a CPU."""


TOLERANCES = {"fp64": 1e-8, "fp32": 1e-4, "fp16": 0.1, "bf16": 0.3}


class AlignSettings(Settings):
    tolerance: NonNegativeFloat | None = None
    """The largest relative gap that `align` accepts. By default, one that suits
    `train.precision`, such as 1e-8 for fp64."""


Part = Literal[
    "train", "inference", "techniques", "kernels", "loader", "host", "ddp", "loop", "nullgpu"
]
DEFAULT_PARTS = tuple(part for part in get_args(Part) if part not in ("loop", "nullgpu"))


class BenchSettings(Settings):
    parts: Annotated[tuple[Part, ...], Field(min_length=1)] = DEFAULT_PARTS
    """What to measure: training steps and inference beside the peers; our step with one setting
    changed at a time; what model.kernels=auto chooses from; the loaders; the main process's own
    time; and DDP on 2 ranks. `loop` runs only when named: on a GPU, it times the whole loop with
    and without CUDA graphs. `bench` refuses `nullgpu`, which is listed only so that stored configs
    load."""
    batch_size: PositiveInt | None = None
    """Images in one device's step. By default, 8 on a CPU and 128 on a GPU."""
    rounds: PositiveInt = 10
    """How often each contender is timed. They take turns, so that drift touches all alike."""
    compile: bool = True
    """Also time training and inference compiled. On a CPU, compiling takes minutes a model."""


class PlanSettings(Settings):
    classes: PositiveInt | None = None
    """The class count to plan for. By default, that of `data`, and for a folder 1,000, or the
    number of columns in data.label_column."""
    memory_gib: Annotated[float, Field(gt=0)] | None = None
    """One device's memory. With it, `plan` searches for the layouts that fit. The `parallel`
    keys that you set stay as they are."""


class Config(Settings):
    seed: Annotated[
        NonNegativeInt, Role.RECIPE, ReadBy(*TRAINS, "align", "eval", "bench", "check-data")
    ] = 0
    """With the recipe, it decides the run."""
    nproc: Annotated[
        PositiveInt,
        Field(le=1024),
        Mark.PER_HOST,
        ReadBy(*TRAINS, "align", "eval", "predict", "plan"),
    ] = 1
    """Start this many ranks on this machine, through torchrun."""
    checkpoint: Annotated[str | None, Mark.PATH, ReadBy("eval", "predict", "export")] = None
    """A run directory (its latest checkpoint), one checkpoint, a weights file or a hub name."""
    images: Annotated[str | None, Mark.PATH, ReadBy("predict")] = None
    """The image file or folder to predict on."""
    out: Annotated[str | None, Mark.PATH, ReadBy("predict", "export")] = None
    """The file to write."""
    format: Annotated[
        Literal["safetensors", "timm", "torchvision", "official", "hf", "onnx"], ReadBy("export")
    ] = "safetensors"
    """The library to export for."""
    world_size: Annotated[PositiveInt | None, Field(le=2**20), ReadBy("plan")] = None
    """The number of ranks to plan for. By default, `nproc`."""
    run: Annotated[RunSettings, ReadBy(*TRAINS)]
    model: Annotated[
        ModelSettings,
        Role.RECIPE,
        ReadBy(*TRAINS, "align", "eval", "predict", "export", "plan", "bench"),
    ]
    data: Annotated[
        DataSettings,
        Role.RECIPE,
        ReadBy(*TRAINS, "align", "eval", "predict", "bench", "check-data"),
    ]
    augment: Annotated[
        AugmentSettings, Role.RECIPE, ReadBy(*TRAINS, "align", "bench", "check-data")
    ]
    mixup: Annotated[MixupSettings, Role.RECIPE, ReadBy(*TRAINS, "align", "bench", "check-data")]
    task: Annotated[
        TaskSettings,
        Role.RECIPE,
        ReadBy(*TRAINS, "eval", "predict", "export", "plan", "check-data"),
    ]
    optim: Annotated[OptimSettings, Role.RECIPE, ReadBy(*TRAINS, "align", "plan", "bench")]
    schedule: Annotated[ScheduleSettings, Role.RECIPE, ReadBy(*TRAINS, "align")]
    curriculum: Annotated[CurriculumSettings, Role.RECIPE, ReadBy(*TRAINS, "plan", "bench")]
    train: Annotated[TrainSettings, ReadBy(*TRAINS, "align")]
    ema: Annotated[EmaSettings, Role.RECIPE, ReadBy(*TRAINS)]
    hooks: Annotated[dict[str, Plugin | None], Role.RECIPE, ReadBy(*TRAINS)] = {}  # noqa: RUF012
    """Your own hooks by name, each with a `_target_` and its arguments."""
    parallel: Annotated[ParallelSettings, ReadBy(*TRAINS, "align", "eval", "predict", "plan")]
    eval: Annotated[EvalSettings, ReadBy("eval")]
    predict: Annotated[PredictSettings, ReadBy("predict")]
    sweep: Annotated[SweepSettings, ReadBy("sweep")]
    align: Annotated[AlignSettings, ReadBy("align")]
    plan: Annotated[PlanSettings, ReadBy("plan")]
    bench: Annotated[BenchSettings, ReadBy("bench")]

    _given: frozenset[str] = PrivateAttr(frozenset())
    _remarks: tuple[str, ...] = PrivateAttr(())
    _hydra: HydraKeys = PrivateAttr(HydraKeys())

    @property
    def hydra(self) -> HydraKeys:
        """A sweep's launcher and sweeper. They are not stored with a run."""
        return self._hydra

    @property
    def remarks(self) -> tuple[str, ...]:
        """Warnings from composing it, such as of a key that is not read."""
        return self._remarks

    @property
    def given(self) -> frozenset[str]:
        """The keys and groups that the user set: typed, or in an experiment or a primary config."""
        return self._given

    @property
    def is_whole_recipe(self) -> bool:
        """Whether it comes from such a file, whose keys for training other commands must bear."""
        return "experiment" in self._given

    @property
    def resolution(self) -> Resolution:
        """The full one, if there is a curriculum."""
        return Resolution(self.data.size, self.model)

    @property
    def watch(self) -> Watch:
        return Watch(self.train.timeout_minutes, Path(self.run.dir))

    @property
    def splits_predictions(self) -> bool:
        """Whether `predict` is to split each image over the ranks of one tp group."""
        needs_whole_maps = self.predict.embeddings or self.predict.heatmap
        count = ranks.size() if ranks.launched() else self.nproc
        return 1 < count == self.parallel.tp and not (self.is_whole_recipe or needs_whole_maps)

    def starts_ranks(self) -> bool:
        """Whether this process has to launch the ranks of `nproc`."""
        if not ranks.launched():
            return self.nproc > 1
        started = ranks.local_size(self.nproc)
        # A stored config keeps the count that its run once had.
        if "nproc" in self.given and not self.is_whole_recipe and self.nproc != started:
            raise UserError(
                f"nproc={self.nproc}, but torchrun started {started} ranks. Leave it out."
            )
        return False

    def in_folder(self, folder: Path | str) -> Self:
        return self.changed("run", dir=str(folder))

    def changed(self, section: str, **values: Any) -> Self:
        """With other values for keys of a section, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_data(self, values: Mapping[str, Any]) -> Self:
        """With other values for keys of `data`, which then count as given."""
        data = DataSettings.model_validate(self.data.model_dump() | dict(values))
        config = self.model_copy(update={"data": data})
        config._given = self._given | {f"data.{key}" for key in values}
        return config

    def fitted(self) -> Self:
        """With the defaults for bands, once `data` is settled: their count, and no RandAugment."""
        config = self
        if not self.data.is_bands:
            return config
        if "model.in_chans" not in self.given:
            config = config.changed("model", in_chans=len(self.data.mean))
        if "augment.rand_ops" not in self.given:
            config = config.changed("augment", rand_ops=0)
        return config.changed("data", loader="torch") if self.data.loader == "auto" else config

    def plain(self) -> dict[str, Any]:
        """As nested dicts and lists."""
        return self.model_dump(mode="json", by_alias=True)


@cache
def sections() -> dict[str, type[Settings]]:
    kinds = {name: field.annotation for name, field in Config.model_fields.items()}
    return {n: k for n, k in kinds.items() if isinstance(k, type) and issubclass(k, Settings)}


@cache
def fields() -> dict[str, FieldInfo]:
    """Every declared key, dotted."""
    nested = sections()
    found = {name: field for name, field in Config.model_fields.items() if name not in nested}
    for section, kind in nested.items():
        found |= {f"{section}.{f.alias or name}": f for name, f in kind.model_fields.items()}
    return found


@cache
def _marks(key: str) -> list[Any]:
    """Those of a key's section, and then its own. A plugin's argument has only the former."""
    path = key.split(".")[:2]
    section = Config.model_fields.get(path[0])
    own = fields().get(".".join(path))
    return [mark for field in (section, own) if field for mark in field.metadata]


@cache
def role(key: str) -> Role:
    """Of a key or a group."""
    if key == "experiment":
        return Role.RECIPE
    if key in (f"optim.{option}" for option in OptimSettings.FIXED_OPTIONS):
        return Role.FIXED
    return [Role.EXECUTION, *(mark for mark in _marks(key) if isinstance(mark, Role))][-1]


def has_mark(key: str, *marks: Mark) -> bool:
    return any(mark in marks for mark in _marks(key))


def in_recipe(key: str) -> bool:
    return role(key) in (Role.FIXED, Role.RECIPE)


def read_by(key: str) -> set[str]:
    """The commands that read a key."""
    return {name for mark in _marks(key) if isinstance(mark, ReadBy) for name in mark.commands}
