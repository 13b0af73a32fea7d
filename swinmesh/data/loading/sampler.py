"""Which samples a step takes. No permutation is stored, so any step costs the same to reach."""

from functools import lru_cache
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from swinmesh import randomness

_ROUNDS = 8


@lru_cache(maxsize=4)
def _moves(seed: int, epoch: int, side: int) -> NDArray[np.int64]:
    """[rounds, 2, side] How far a round moves each column along itself, and then each row."""
    keys = randomness.bits(seed, "order", epoch, np.arange(2 * _ROUNDS)).reshape(_ROUNDS, 2, 1)
    lines = np.arange(side, dtype=np.uint64)
    return (randomness.bits(seed, "order round", lines ^ keys) >> 8).view(np.int64)


def shuffled(seed: int, epoch: int, positions: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """The samples at `positions` of this epoch's permutation of range(count).

    A Feistel network permutes a grid that is just larger than `count`. A result that falls outside
    goes through it again, which leaves a permutation of the cells inside.
    """
    rows = isqrt(count - 1) + 1
    columns = -(-count // rows)
    samples = positions.astype(np.int64)
    outside = np.ones(len(samples), dtype=bool)
    while outside.any():
        row, column = np.divmod(samples[outside], columns)
        for down, across in _moves(seed, epoch, rows):
            row = (row + down[column]) % rows
            column = (column + across[row]) % columns
        samples[outside] = row * columns + column
        outside = samples >= count
    return samples


def step_samples(
    seed: int, step: int, count: int, batch_size: int, share: range
) -> tuple[int, NDArray[np.int64]]:
    """The epoch of a step (both from 0), and the samples at `share` of its global batch."""
    epoch, batch = divmod(step, count // batch_size)
    positions = batch * batch_size + np.arange(share.start, share.stop)
    return epoch, shuffled(seed, epoch, positions, count)


def substitute(seed: int, epoch: int, sample: int, attempt: int, count: int) -> int:
    """The sample that stands in for a damaged one, whichever rank or worker meets it."""
    return int(randomness.bits(seed, "substitute", epoch, sample, attempt)) % count
