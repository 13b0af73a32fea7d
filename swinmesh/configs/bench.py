"""The keys of `bench`."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from swinmesh.settings import Settings

Part = Literal[
    "train", "inference", "techniques", "kernels", "loader", "host", "ddp", "nullgpu", "loop"
]
DEFAULT_PARTS = tuple(part for part in get_args(Part) if part not in ("nullgpu", "loop"))


class BenchSettings(Settings):
    parts: Annotated[tuple[Part, ...], Field(min_length=1)] = DEFAULT_PARTS
    """What to measure: training steps and inference beside the peers; our step with one setting
    changed at a time; each fused candidate on a GPU; the loaders; the main process's own time; and
    DDP on 2 ranks. Two run only when named, and need no GPU: `nullgpu` counts what a pass asks of
    one, and `loop` times the whole loop with and without CUDA graphs."""
    batch_size: PositiveInt | None = None
    """Images in one device's step. By default, 8 on a CPU and 128 on a GPU, real or null."""
    rounds: PositiveInt = 10
    """How often each contender is timed. They take turns, so that drift touches all alike."""
    compile: bool = True
    """Also time training and inference compiled. On a CPU, compiling takes minutes a model."""
