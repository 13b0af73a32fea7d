"""Run the pipeline on a reader's batches, and get past a file that it fails on."""

import logging
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline
from torch import Tensor

from swinmesh.data.dali.graph import define, input_names
from swinmesh.data.dali.reader import DaliReader
from swinmesh.data.reader import Batch
from swinmesh.errors import some

log = logging.getLogger(__name__)

Inputs = dict[str, NDArray[Any]]
# An operator's std::invalid_argument and std::out_of_range arrive as the last two.
_FAILURES = RuntimeError, ValueError, IndexError


class Runner:
    """Each run takes one batch and gives that batch, so a failure is never another batch's.

    The loader's thread calls it ahead of the training step, which is where prefetching comes from.
    """

    def __init__(
        self, reader: DaliReader, batch_size: int, device: torch.device, threads: int
    ) -> None:
        self._reader, self._batch_size, self._threads = reader, batch_size, threads
        self._gpu = device.index if device.type == "cuda" else None
        self._pipeline: Pipeline | None = None

    def __call__(self, batch: Batch, refused: frozenset[int] = frozenset()) -> Batch:
        if not len(batch.samples):
            size = self._reader.data.size
            return batch._replace(images=torch.empty((0, *size, 3), dtype=torch.uint8))
        try:
            return batch._replace(images=self._run(batch.images, slice(None)))
        except _FAILURES as error:
            reason = " ".join(str(error).rpartition("encountered:")[2].split())[:200]
            # DALI seldom names the file, so each goes through alone.
            rows = enumerate(batch.samples.tolist())
            failing = {sample for row, sample in rows if self._fails(batch.images, row)}
            if failing <= refused:
                raise
        # Pillow has the last word on those files: it decodes them, or says what is wrong.
        again = replace(self._reader, refused=refused | failing)(batch.task)
        batch = self(again, refused | failing)
        if rescued := sorted(failing - refused - batch.bad.keys()):
            log.warning(
                "DALI failed on %s (%s), so Pillow decoded in its place, which is slow. "
                "If this happens often, set data.loader=torch.",
                some(map(self._reader.source.name, rescued), 3),
                reason,
            )
        return batch

    def _fails(self, inputs: Inputs, row: int) -> bool:
        try:
            self._run(inputs, slice(row, row + 1))
        except _FAILURES:
            return True
        return False

    def _run(self, inputs: Inputs, rows: slice) -> Tensor:
        # A pipeline that has raised is of no more use, so it is kept only after a good run.
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is None:
            pipeline = define(
                self._reader,
                self._gpu is not None,
                batch_size=self._batch_size,
                num_threads=self._threads,
                device_id=self._gpu,
            )
        shapes, blob = inputs["content_shape"], inputs["content"]
        spans = pairwise([0, *np.cumsum(shapes.prod(axis=1)).tolist()])
        content = [blob[a:b].reshape(s) for (a, b), s in zip(spans, shapes.tolist(), strict=True)]
        given = inputs | {"content": content}
        (images,) = pipeline.run(**{name: given[name][rows] for name in input_names(self._reader)})
        self._pipeline = pipeline
        if self._gpu is None:
            return torch.from_dlpack(images.as_tensor())
        # A run without a stream ends on the host, so any stream may read the result. When the
        # tensor is dropped, DALI waits for the device in a thread before it reuses the memory.
        with torch.cuda.device(self._gpu):
            return torch.from_dlpack(images.as_tensor())
