"""The `data`, `augment` and `mixup` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from swinmesh.runtime.settings import MOST_SIDE, Fraction, Mark, Plugin, ReadBy, Role, Settings

Portion = Annotated[float, Field(gt=0, le=1)]
Side = Annotated[PositiveInt, Field(le=MOST_SIDE)]
_Samples = Annotated[PositiveInt, Field(le=10**8)]
_Separator = Literal["none", "space", "|", ";", "|;", ",", "+", "&", "/"]
_PREPROCESSES = ReadBy("export")
ValueType = Literal["uint8", "integer", "float"]

SPLITS = "train", "val", "test"
MEANING = "empty_cells", "uncertain"
"""The keys that say what labels mean, which hold for any file that a model is scored on."""
NOTATION = "encoding", "decimal", "separator"
"""The keys that say how one dataset's files are written."""
HOW_TO_READ = "path_column", "label_column", *NOTATION, *MEANING
DESCRIPTION = *SPLITS, *(f"{split}_images" for split in SPLITS), *HOW_TO_READ
"""The keys that say how to read `data.root`. A resume compares what they lead to."""
SPLITTING = "holdout_when", "holdout_seed", "copies"
"""The keys that say which of the images are scored, likewise."""


def _known_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError(
            f"data.encoding={name} is not an encoding. Write one such as shift_jis, gbk or cp1251"
        ) from None
    return name


def _rising(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] >= limits[1]:
        raise ValueError("data.value_range is [black, white], with the smaller value first")
    return limits


def _from_one(bands: tuple[int, ...]) -> tuple[int, ...]:
    if not bands or min(bands) < 1:
        raise ValueError("data.bands takes bands counted from 1: write [1,2,3] for the first three")
    return bands


_Path = Annotated[str | None, Role.EXECUTION, Mark.PATH]


def _as_headers(value: object) -> object:
    """A column's number, or a header such as 2020, arrives as a number."""
    if isinstance(value, list | tuple):
        if not value or len(set(map(str, value))) < len(value):
            raise ValueError("data.label_column must name each column once")
        return tuple(map(_as_headers, value))
    return str(value) if type(value) is int else value


_Headers = BeforeValidator(_as_headers)


class DataSettings(Settings):
    """Where the images are, and how they are read."""

    kind: Annotated[
        Literal["imagenet", "cifar10", "cifar100", "folder", "digits", "synthetic", "python"],
        ReadBy("plan", "export"),
    ] = "synthetic"
    """Which dataset this is; `data=NAME` sets it. python marks a run whose data was passed to
    swinmesh.train."""
    root: _Path = None
    """The dataset's folder, archive or list file. Its splits are detected, unless data.train,
    data.val or data.test is set. Without one, CIFAR is downloaded to the cache."""
    train: _Path = None
    """The training split, from data.root: class folders, an archive, a list, a Parquet file, or a
    pattern such as train-*.tar."""
    val: _Path = None
    """The validation split, likewise. The word test lets the test split choose checkpoints."""
    test: _Path = None
    """The test split, likewise. It chooses nothing. Training scores it only if there is no
    validation split."""
    train_images: _Path = None
    """The folder or archive that the training list's paths start from. By default it is sought."""
    val_images: _Path = None
    """The same for the validation list."""
    test_images: _Path = None
    """The same for the test list."""
    path_column: Annotated[str | None, _Headers, Role.EXECUTION] = None
    """The column that has the images or their paths: its header, or its number from 1."""
    label_column: Annotated[str | tuple[str, ...] | None, _Headers, Role.EXECUTION] = None
    """The column that has the labels, likewise. task=multilabel and task=regress also take a list
    of columns, such as [rust,miner]."""
    decimal: Annotated[Literal["point", "comma"] | None, Role.EXECUTION] = None
    """The decimal mark of task=regress's numbers. It is needed only where a column does not tell,
    as with 1,500 or 1.500."""
    separator: Annotated[_Separator | None, Role.EXECUTION] = None
    """What stands between the tags in a cell. It is needed only where a column does not tell."""
    empty_cells: Annotated[Literal["unknown", "negative"] | None, Role.EXECUTION] = None
    """What an empty cell means to task=multilabel. By default it is unknown: it is neither learnt
    nor scored."""
    uncertain: Annotated[Literal["unknown", "negative", "positive"] | None, Role.EXECUTION] = None
    """What -1 means to task=multilabel, as in CheXpert. By default it is negative in a list that
    has no 0, and is refused in one that has."""
    encoding: Annotated[str | None, AfterValidator(_known_encoding), Role.EXECUTION] = None
    """The lists' encoding, such as shift_jis or gbk. By default, UTF-8."""
    image_size: Annotated[Side | tuple[Side, Side] | None, Role.FIXED, ReadBy("plan", "export")] = (
        None
    )
    """The model's input: a number or [height, width]. By default, the model's own."""
    crop_pct: Annotated[Portion, _PREPROCESSES] = 0.875
    """Evaluation resizes to image_size / crop_pct, and keeps the centre."""
    crop_mode: Annotated[Literal["center", "squash", "border"], _PREPROCESSES] = "center"
    """That resize fits the shorter side (center), both sides (squash), or the longer side, with
    the rest padded in the colour data.mean (border)."""
    interpolation: Annotated[Literal["bicubic", "bilinear"], _PREPROCESSES] = "bicubic"
    """The filter that resizes images, in training and in evaluation."""
    mean: Annotated[tuple[float, ...], Field(min_length=1), _PREPROCESSES] = (0.485, 0.456, 0.406)
    """Subtracted from each channel: on a scale of 0 to 1 for 8-bit images, and otherwise in the
    files' own units. For bands, by default that of a sample of the training split."""
    std: Annotated[tuple[PositiveFloat, ...], Field(min_length=1), _PREPROCESSES] = (
        0.229,
        0.224,
        0.225,
    )
    """Divides each channel after that."""
    exif: bool = False
    """Turn each photo upright by its EXIF orientation. The published recipe does not."""
    read_as: Annotated[Literal["auto", "rgb", "bands"], Role.FIXED, _PREPROCESSES] = "auto"
    """Whether every image becomes 8-bit RGB, or gives the model its bands at their full depth. auto
    is bands if most training images hold more than an 8-bit picture, unless data.bit_depth,
    data.value_range or data.alpha say how to make one."""
    bands: Annotated[tuple[int, ...], AfterValidator(_from_one)] | None = None
    """Which of a file's bands are used, and in which order, counted from 1. By default, all. The
    pages of a TIFF count as bands. rgb takes three, such as [4,3,2], or one as grey."""
    band_axis: Literal["first", "last"] | None = None
    """Where an array has its bands. It is needed only where the shape does not tell."""
    nodata: float | None = None
    """A value that marks a band's pixel as missing, as NaN and a TIFF's own no-data value do."""
    value_type: Annotated[ValueType | Literal["any"] | None, _PREPROCESSES] = None
    """What all bands must be stored as. By default, what the training images are. any vouches that
    all files are in the units of data.mean and data.std."""
    value_range: Annotated[tuple[float, float], AfterValidator(_rising)] | None = None
    """Values outside this range, such as [-1000,400], are clipped. For rgb, its ends are black and
    white in 16- and 32-bit files, and it overrules data.bit_depth."""
    bit_depth: Annotated[int, Field(ge=1, le=32)] | None = None
    """For rgb, how many bits the images in 16- and 32-bit files use, such as 12. By default what
    the file states, or else 16; floats go from 0 to 1. Values outside that are refused."""
    alpha: bool = False
    """For rgb, take the band after an image's grey or RGB bands for transparency, even if the file
    does not say so, if it looks like data, or if data.bands is set."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of each class that is held out of the training split, for validation."""
    holdout_when: Annotated[Literal["unsplit", "no_val", "always"], Role.EXECUTION] = "unsplit"
    """When images are held out: if there is neither a validation nor a test split, if there is no
    validation split, or always. Setting data.holdout makes it always, and choosing a checkpoint or
    a trial by its score makes it no_val."""
    holdout_seed: Annotated[NonNegativeInt | None, Role.EXECUTION] = None
    """The seed that picks the held-out images. By default, that of the initial weights' run if it
    had this dataset, or else `seed`."""
    copies: Annotated[Literal["drop", "keep"], Role.EXECUTION] = "drop"
    """Whether byte-identical copies of training images are left out of scores. keep scores a split
    as it was published, copies included."""
    unseen: Annotated[bool, Role.EXECUTION] = False
    """Vouch that model.weights trained on none of these images, if they do not record theirs.
    For weights that were pre-trained without labels, score even the images that they saw."""
    sampler: Literal["uniform", "balanced"] = "uniform"
    """How training draws images: each once an epoch (uniform), or each class equally often
    (balanced). An epoch has the same length either way."""
    loader: Annotated[Literal["auto", "dali", "torch"], Role.ARITHMETIC] = "auto"
    """What decodes and augments. auto takes DALI for RGB on CUDA, if it is installed and works."""
    hardware_decoder: Annotated[Literal["auto"] | bool, Role.ARITHMETIC] = "auto"
    """Whether DALI uses the GPU's hardware JPEG decoder, if it has one. Its pixels differ a little
    from the software decoder's. auto is on only for training batches in bf16 and fp16."""
    workers: Annotated[NonNegativeInt | None, Field(le=1024), Role.EXECUTION, Mark.PER_HOST] = None
    """Loader processes per rank; 0 loads in the main process. By default, on a GPU the rank's share
    of the cores, up to 16. On a CPU it is 0, except that `predict` takes one for four threads."""
    bad_files: Annotated[Literal["skip", "skip_all", "error"], Role.EXECUTION] = "skip"
    """A damaged file is replaced in training and left out of evaluation (skip), or is an error.
    skip_all also skips files that are over data.max_pixels, or that you may not read."""
    max_bad_share: Annotated[Fraction | None, Role.EXECUTION] = None
    """Training and scoring stop once more than this share of a split is damaged. By default 0.1,
    but a small split may have 20 damaged files, if they are no more than a third of it."""
    max_pixels: PositiveInt = 100_000_000
    """An image with more pixels is refused, and is never decoded."""
    synthetic_train: _Samples = 2048
    """The number of training images of data=synthetic."""
    synthetic_val: _Samples = 128
    """The number of validation images of data=synthetic."""
    synthetic_classes: Annotated[PositiveInt, Field(le=10**6), ReadBy("plan")] = 10
    """The number of classes of data=synthetic."""

    @property
    def names_splits(self) -> bool:
        return any(getattr(self, split) for split in SPLITS)

    @property
    def label_columns(self) -> tuple[str, ...]:
        wanted = self.label_column
        return (wanted,) if isinstance(wanted, str) else wanted or ()

    @property
    def location(self) -> dict[str, Any]:
        """`root` and the keys of `DESCRIPTION`, those that are set."""
        return {key: value for key in ("root", *DESCRIPTION) if (value := getattr(self, key))}

    @property
    def size(self) -> tuple[int, int]:
        """(height, width) of the model's input."""
        if self.image_size is None:
            raise ValueError("Set image_size to the model's input size before loading images.")
        if isinstance(self.image_size, int):
            return self.image_size, self.image_size
        return self.image_size

    @property
    def is_bands(self) -> bool:
        """Left at `auto`, as in a run from before that key, images are read as RGB."""
        return self.read_as == "bands"

    @property
    def band_numbers(self) -> tuple[int, ...]:
        """Once the bands are settled, each channel's band in the files."""
        return self.bands or tuple(range(1, len(self.mean) + 1))

    @property
    def asks_for_bands(self) -> bool:
        """Whether a key is set that RGB has no use for."""
        has_other_count = self.bands is not None and len(self.bands) not in (1, 3)
        return has_other_count or self.nodata is not None or self.value_type is not None

    @property
    def changes_rgb(self) -> bool:
        """Whether `bands` changes an ordinary colour image."""
        return self.bands not in (None, (1, 2, 3))

    def for_precision(self, precision: str) -> Self:
        """With `hardware_decoder=auto` resolved for training batches in this precision."""
        if self.hardware_decoder != "auto":
            return self
        return self.model_copy(update={"hardware_decoder": precision in ("bf16", "fp16")})

    def for_scoring(self) -> Self:
        """With `hardware_decoder=auto` resolved to off, so that a score depends on no GPU model."""
        return self.for_precision("fp32")


class AugmentSettings(Settings):
    """What happens to each training image by itself, in this order."""

    transform: Plugin | None = None
    """Your own function of (PIL image, numpy Generator), named by augment.transform._target_. It
    gets the whole image, and returns a PIL image or a uint8 array. For bands, it gets and returns
    a float array [height, width, bands]."""
    rot90: Fraction = 0.0
    """The probability of a turn by 0, 90, 180 or 270 degrees, each as likely as the others."""
    crop: bool = True
    """Take a random resized crop. Without one, the image is framed as in evaluation."""
    crop_scale: tuple[Portion, Portion] = (0.08, 1.0)
    """The least and the most of the image's area that the crop covers."""
    crop_ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """The least and the most width / height of the crop."""
    padding: Annotated[NonNegativeInt, Field(le=MOST_SIDE)] = 0
    """Above 0, replaces the resized crop: frame the image as in evaluation, pad it with this many
    black pixels (for bands, missing ones) on each side, and crop at random."""
    flip: Fraction = 0.5
    """The probability of a horizontal flip."""
    vflip: Fraction = 0.0
    """The probability of a vertical flip."""
    rand_ops: Annotated[int, Field(ge=0, le=8)] = 2
    """The number of RandAugment operations drawn for an image; 0 is off. It needs RGB, so for
    bands the default is 0."""
    rand_prob: Fraction = 0.5
    """The probability that a drawn operation is applied."""
    rand_magnitude: Annotated[float, Field(ge=0, le=10)] = 9.0
    """The mean strength of an operation, from 0 to 10."""
    rand_magnitude_std: NonNegativeFloat = 0.5
    """The standard deviation of that strength."""
    color_jitter: NonNegativeFloat | tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (
        0.0
    )
    """Scales brightness, contrast and saturation, each by a factor within this much of 1. One
    number, or one for each; 0 is off."""
    erase: Fraction = 0.25
    """The probability that a random box is filled with noise."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for key, (low, high) in {
            "crop_scale": self.crop_scale,
            "crop_ratio": self.crop_ratio,
        }.items():
            if low > high:
                raise ValueError(f"augment.{key} is [least, most]: write [{high},{low}]")
        return self


class MixupSettings(Settings):
    """Mixup and cutmix, between neighbours in the global batch."""

    enabled: Annotated[bool, ReadBy("plan")] = True
    """Mix every pair of training images, by mixup or by cutmix."""
    alpha: PositiveFloat = 0.8
    """Mixup draws its weight from Beta(alpha, alpha)."""
    cutmix_alpha: PositiveFloat = 1.0
    """The same for the area that cutmix keeps."""
    cutmix_prob: Fraction = 0.5
    """The probability of cutmix rather than mixup; 0 and 1 leave only one of them."""
    group_size: Annotated[int, Field(gt=0, multiple_of=2)] = 128
    """This many images of the global batch share one weight and box."""
