"""The tensors of a launch, and the races between its programs."""

import ctypes

import numpy as np

from tests.ptx.fault import Fault

REGION = 44
"""Each tensor lies alone in a region of 2 ** REGION bytes, so a stray access cannot hit another."""
WIDEST = 16
"""The most bytes that a thread moves at once."""


class Buffer:
    """The bytes from a tensor's first element to its last."""

    def __init__(self, name, tensor, region):
        if tensor.device.type != "cpu":
            raise ValueError(f"`{name}` is on {tensor.device}, not on the CPU")
        sides = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((side - 1) * stride for side, stride in sides) if tensor.numel() else 0
        self.name, self.start = name, tensor.data_ptr() % WIDEST
        self.end = self.start + elements * tensor.element_size()
        self.host = tensor.data_ptr() - self.start
        self.origin = (2 * region + 1) << (REGION - 1)
        memory = (ctypes.c_uint8 * (self.end + -self.end % WIDEST)).from_address(self.host)
        self.pieces = {size: np.frombuffer(memory, f"V{size}") for size in (1, 2, 4, 8, 16)}
        self.reads, self.writes = [], []
        """Each access as (program, size, the indices of its pieces)."""

    def overlaps(self, other):
        return (
            self.host + self.start < other.host + other.end
            and other.host + other.start < self.host + self.end
        )


class GlobalMemory:
    def __init__(self):
        self.buffers = {}

    def add(self, name, tensor):
        """Gives the address at which the kernel finds `tensor`."""
        region = len(self.buffers) + 1
        buffer = self.buffers[region] = Buffer(name, tensor, region)
        return buffer.origin + buffer.start

    def read(self, program, addresses, size):
        """Gives [addresses] of a void dtype."""
        values = np.empty(len(addresses), f"V{size}")
        for buffer, threads, pieces in self._locate(addresses, size):
            buffer.reads.append((program, size, pieces))
            values[threads] = buffer.pieces[size].take(pieces)
        return values

    def write(self, program, addresses, values):
        size = values.itemsize
        for buffer, threads, pieces in self._locate(addresses, size):
            buffer.writes.append((program, size, pieces))
            buffer.pieces[size][pieces] = values[threads]

    def check_races(self):
        """Call it after the last program. Arguments may be views of the same memory."""
        for buffer in self.buffers.values():
            if buffer.writes:
                _check_races(buffer, [b for b in self.buffers.values() if b.overlaps(buffer)])

    def _locate(self, addresses, size, threads=slice(None)):
        """Each buffer that is touched, by which threads, and at which pieces."""
        own = addresses[threads]
        low, high = int(own.min()), int(own.max())
        if low >> REGION != high >> REGION:
            regions = addresses >> REGION
            parts = (self._locate(addresses, size, regions == r) for r in np.unique(regions))
            return [found for part in parts for found in part]
        if (buffer := self.buffers.get(low >> REGION)) is None:
            raise Fault(f"global memory access out of bounds, at {low:#x}")
        low, high = low - buffer.origin - buffer.start, high - buffer.origin - buffer.start + size
        if low < 0 or high > buffer.end - buffer.start:
            raise Fault(
                f"global memory access out of bounds: bytes {low} to {high} of `{buffer.name}`, "
                f"which has {buffer.end - buffer.start}"
            )
        if np.bitwise_or.reduce(own) % size:
            raise Fault(f"misaligned access of {size} bytes to `{buffer.name}`")
        return [(buffer, threads, (own - buffer.origin) >> (size.bit_length() - 1))]


def _check_races(written, aliases):
    """No byte that a program writes through `written` may be touched by another program."""
    unit = min(size for buffer in aliases for _, size, _ in buffer.reads + buffer.writes)
    origin = min(buffer.host for buffer in aliases)
    length = max(buffer.host + buffer.end for buffer in aliases) - origin
    writers = np.zeros((length + -length % WIDEST) // unit, np.int32)

    def cells(buffer, size):
        return writers[(buffer.host - origin) // unit :].reshape(-1, size // unit)

    for program, size, pieces in written.writes:
        cells(written, size)[pieces] = program + 1
    for buffer in aliases:
        for verb, accesses in ("writes", buffer.writes), ("reads", buffer.reads):
            for program, size, pieces in accesses:
                found = cells(buffer, size).take(pieces, 0)
                if (others := found[(found != 0) & (found != program + 1)]).size:
                    raise Fault(
                        f"program {program} {verb} bytes of `{buffer.name}` "
                        f"that program {others[0] - 1} writes"
                    )
