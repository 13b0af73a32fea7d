"""The keys of `eval` and `predict`."""

from pydantic import PositiveInt

from swinmesh.settings import Settings


class EvalSettings(Settings):
    ema: bool = False
    """Take the checkpoint's EMA weights. `predict` and `export` follow this key too."""
    all_checkpoints: bool = False
    """Score every checkpoint of the run, into one table and `checkpoints.csv`."""
    by_position: bool = False
    """Pair the data's classes with the head's rows in order, whatever their names."""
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
