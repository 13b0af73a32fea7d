"""The keys of `eval` and `predict`."""

from typing import Literal

from pydantic import PositiveInt

from swinmesh.settings import Settings


class EvalSettings(Settings):
    ema: bool = False
    """Take the checkpoint's EMA weights. `predict` and `export` follow this key too."""
    all_checkpoints: bool = False
    """Score every checkpoint of the run, into one table and `checkpoints.csv`."""
    by_position: bool = False
    """Pair the data's classes with the head's rows in order, whatever their names."""
    class_order: Literal["text", "natural"] | None = None
    """The order of the rows of a head without names: as torchvision and the official repo sort
    folders (text: 1, 10, 2), or as timm does (natural: 1, 2, 10). By default, the dataset's."""
    every_image: bool = False
    """Score all of a dataset that has no validation split, though the weights' run held out a part
    of its own. For images that the run never saw."""
    per_class: bool = False
    """Write each class's accuracy to `per_class.csv`."""
    confusion: bool = False
    """Plot the confusion matrix in `confusion.png`, with its counts in `confusion.csv`."""
    predictions: bool = False
    """Write each image's label and prediction to `predictions.csv`."""


class PredictSettings(Settings):
    top: PositiveInt = 5
    """How many classes to print for each image."""
    jsonl: bool = False
    """Print one JSON object per image. `out=FILE.jsonl` writes the same lines to a file."""
