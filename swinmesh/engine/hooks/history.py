"""The run's history, in `metrics.jsonl` and TensorBoard, with no step twice and none missing."""

import io
import json
import mmap
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from swinmesh.checkpoint.run_dir import to_json
from swinmesh.data.pictures import pictures
from swinmesh.data.settings import DataSettings
from swinmesh.engine.hooks.base import Hook, Record, is_evaluation

if TYPE_CHECKING:
    from swinmesh.engine.trainer import Trainer

GRID_SIDE = 4
_PICTURES = "val/pictures"


def cut_from(file: BinaryIO, step: int) -> None:
    """Truncate the lines from `step` on, and partly written ones. It reads from the end only."""
    end = file.seek(0, os.SEEK_END)
    if not end:
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError, KeyError, TypeError):
                if text[end - 1] == ord("\n") and json.loads(text[start:end])["step"] < step:
                    break
            end = start
    file.truncate(end)


class History(Hook):
    """Writes every record, one grid of augmented images, and each evaluation's pictures.

    The checkpoint keeps the records of the last logged step. A resume cuts the history back to
    before that step and writes them again, which also repairs a partly written line.
    """

    def __init__(self, run_dir: Path, data: DataSettings) -> None:
        self.run_dir, self.data = run_dir, data
        self._newest: list[Record] = []
        self._shown: dict[str, Tensor] = {}
        """The pictures of the newest records' step, by their tag."""
        self._files = ExitStack()
        self._writes = False

    def on_start(self, trainer: "Trainer") -> None:
        self._writes = trainer.world.is_main
        if not self._writes:
            return
        self._lines = self._files.enter_context((self.run_dir / "metrics.jsonl").open("a+b"))

        # Events are written synchronously, not by SummaryWriter's thread, so that a kill loses none
        # from before the checkpoint and a full disk raises in the loop.
        board = self.run_dir / "tensorboard"
        board.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.swinmesh"
        self._events = self._files.enter_context((board / name).open("wb"))
        self._event(file_version="brain.Event:2")
        if self._newest:
            self._rewrite(self._newest[0]["step"])
        else:
            self._rewrite(trainer.step + 1 if trainer.step else 0)

    def _rewrite(self, step: int) -> None:
        """Replace the history from `step` on with the newest records."""
        cut_from(self._lines, step)
        # TensorBoard drops what it has read from this step on.
        self._event(step=step, session_log=SessionLog(status=SessionLog.START))
        for record in self._newest:
            self._write(record)
        for tag, grid in self._shown.items():
            self._show(tag, step, grid)

    def after_step(self, trainer: "Trainer") -> None:
        if self._writes and trainer.step == 1:
            self._show("train/images", 0, self._grid(trainer.images[: GRID_SIDE**2], GRID_SIDE))

    def on_evaluation(self, trainer: "Trainer", record: Record) -> None:
        if (made := getattr(trainer.hooks["validation"], "pictures", None)) is not None:
            self._shown[_PICTURES] = self._grid(made, 2)
            if self._writes:
                self._show(_PICTURES, record["step"], self._shown[_PICTURES])

    def on_record(self, trainer: "Trainer", record: Record) -> None:
        same_step = [old for old in self._newest if old["step"] == record["step"]]
        # A step that is scored anew, on other data, keeps only the new score.
        kept = [old for old in same_step if not (is_evaluation(old) and is_evaluation(record))]
        self._newest, self._shown = [*kept, record], self._shown if same_step else {}
        if self._writes and len(kept) < len(same_step):
            self._rewrite(record["step"])
        elif self._writes:
            self._write(record)

    def close(self) -> None:
        # Whatever could not be written has raised already.
        with suppress(OSError):
            self._files.close()

    def state_dict(self) -> dict[str, Any]:
        if self._writes:
            # The history must reach the disk before the checkpoint that follows it.
            os.fsync(self._lines.fileno())
            os.fsync(self._events.fileno())
        return {"newest": self._newest} | self._shown

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._newest = state["newest"]
        self._shown = {tag: state[tag] for tag in state.keys() & {_PICTURES}}

    def _write(self, record: Record) -> None:
        self._lines.write(to_json(record).encode())
        self._lines.flush()
        scalars = [
            Summary.Value(
                tag=f"val/{key.removeprefix('val_')}" if is_evaluation(record) else f"train/{key}",
                simple_value=value,
            )
            for key, value in record.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._event(step=record["step"], summary=Summary(value=scalars))

    def _event(self, **content: Any) -> None:
        RecordWriter(self._events).write(
            Event(wall_time=time.time(), **content).SerializeToString()
        )
        self._events.flush()

    def _grid(self, images: Tensor, across: int) -> Tensor:
        """uint8 [height, width, 3]"""
        tiles, across = pictures(images, self.data), max(1, min(across, len(images)))
        tiles = np.pad(tiles, [(0, -len(tiles) % across), (0, 0), (0, 0), (0, 0)])
        return (
            torch.from_numpy(tiles)
            .unflatten(0, (-1, across))
            .transpose(1, 2)
            .flatten(2, 3)
            .flatten(0, 1)
        )

    def _show(self, tag: str, step: int, grid: Tensor) -> None:
        Image.fromarray(grid.numpy()).save(png := io.BytesIO(), "PNG")
        height, width, _ = grid.shape
        image = Summary.Image(
            height=height, width=width, colorspace=3, encoded_image_string=png.getvalue()
        )
        self._event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))
