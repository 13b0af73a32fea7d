"""A program's shared memory, and the races on it.

Threads run in lockstep here, so a race never shows in the values. It is found from the bytes that
each warp has touched since the last barrier. A set of bytes is an int, with a bit for each.
"""

from functools import cached_property, reduce
from operator import or_

import numpy as np

from tests.ptx.fault import Fault


def _union(sets):
    return reduce(or_, sets, 0)


class Access:
    """Pieces of `size` bytes at `addresses`, each touched by the warp beside it in `warps`."""

    def __init__(self, addresses, size, warps, warp_count, capacity):
        if addresses.min() < 0 or addresses.max() + size > capacity:
            raise Fault("shared memory access out of bounds")
        if (addresses % size).any():
            raise Fault("misaligned shared memory access")
        self.size, self.pieces = size, addresses.astype(np.intp) // size
        self.warps, self.warp_count = warps, warp_count
        self.bytes = self._bytes_of(self.pieces)

    @cached_property
    def by_warp(self):
        return [self._bytes_of(self.pieces[self.warps == warp]) for warp in range(self.warp_count)]

    @cached_property
    def repeats(self):
        return self.bytes.bit_count() < self.pieces.size * self.size

    def _bytes_of(self, pieces):
        if not pieces.size:
            return 0
        first = int(pieces.min())
        touched = np.bincount(pieces.ravel() - first).astype(bool).repeat(self.size)
        return (
            int.from_bytes(np.packbits(touched, bitorder="little"), "little") << first * self.size
        )


class Accesses:
    """Several accesses, and all their bytes."""

    def __init__(self):
        self.members, self.bytes = [], 0

    def add(self, access):
        self.members.append(access)
        self.bytes |= access.bytes

    def by_warp(self, near):
        """Each warp's bytes, of the members that overlap `near`."""
        overlapping = [access.by_warp for access in self.members if access.bytes & near.bytes]
        return [_union(sets[warp] for sets in overlapping) for warp in range(near.warp_count)]


class Pending:
    """Asynchronous accesses, which are committed in groups and waited for oldest first."""

    def __init__(self):
        self.groups, self.bytes = [Accesses()], 0

    def add(self, access):
        self.groups[-1].add(access)
        self.bytes |= access.bytes

    def commit(self):
        self.groups.append(Accesses())

    def wait(self, keep, finished):
        """Move all but the newest `keep` committed groups into `finished`."""
        while len(self.groups) - 1 > keep:
            for access in self.groups.pop(0).members:
                finished.add(access)
        self.bytes = _union(group.bytes for group in self.groups)


def _others(by_warp, team=1):
    """For each warp, the bytes of the warps outside its team of `team` neighbours."""
    return [
        _union(theirs for other, theirs in enumerate(by_warp) if other // team != warp // team)
        for warp in range(len(by_warp))
    ]


class SharedMemory:
    def __init__(self, capacity):
        # All ones is NaN, so a read of what was never written shows in the result.
        self.data = np.full(capacity + -capacity % 16, 0xFF, np.uint8)
        self.copies, self.products = Pending(), Pending()
        self.barrier()

    def barrier(self):
        self.reads, self.writes, self.product_reads = Accesses(), Accesses(), Accesses()

    def read(self, access):
        """Gives [pieces] of a void dtype."""
        self._check_copies(access)
        if access.bytes & self.writes.bytes:
            written = self.writes.by_warp(access)
            for wanted, own, theirs in zip(access.by_warp, written, _others(written), strict=True):
                if wanted & theirs & ~own:
                    raise Fault("shared memory read after another warp's write, with no barrier")
        self.reads.add(access)
        return self._pieces(access).take(access.pieces)

    def write(self, access, values):
        self._overwrite(access, values)
        self.writes.add(access)

    def start_copy(self, access, values):
        """The values land at once, since any access before the wait is a fault."""
        self._overwrite(access, values)
        self.copies.add(access)

    def wait_for_copies(self, keep):
        self.copies.wait(keep, self.writes)

    def start_product(self, access):
        """Reads an operand of a wgmma, which may read it again until it is waited for."""
        self._check_copies(access)
        if access.bytes & self.writes.bytes:
            raise Fault("wgmma reads shared memory after a write, with no barrier")
        self.products.add(access)
        return self._pieces(access).take(access.pieces)

    def wait_for_products(self, keep):
        self.products.wait(keep, self.product_reads)

    def _pieces(self, access):
        return self.data.view(f"V{access.size}")

    def _check_copies(self, access):
        if access.bytes & self.copies.bytes:
            raise Fault("shared memory used under a cp.async that was not waited for")

    def _overwrite(self, access, values):
        self._check_copies(access)
        if access.bytes & self.products.bytes:
            raise Fault("shared memory written under a running wgmma")
        # A wgmma is waited for by its four warps together.
        for reads, team in (self.reads, 1), (self.product_reads, 4):
            if access.bytes & reads.bytes:
                theirs = _others(reads.by_warp(access), team)
                if any(a & b for a, b in zip(access.by_warp, theirs, strict=True)):
                    raise Fault("shared memory written after another warp's read, with no barrier")
        if access.repeats or access.bytes & self.writes.bytes:
            self._overwrite_by_warp(access, values)
        else:
            self._pieces(access)[access.pieces] = values

    def _overwrite_by_warp(self, access, values):
        """Warps that hold copies of a value all store it, so only different values are a race."""
        pieces, earlier = self._pieces(access), 0
        for warp, theirs in enumerate(_others(self.writes.by_warp(access))):
            own = access.warps == warp
            at, contested = access.pieces[own], access.by_warp[warp] & (theirs | earlier)
            before = pieces[at]
            pieces[at] = values[own]
            if contested:
                changed = np.flatnonzero(before.view(np.uint8) != pieces[at].view(np.uint8))
                addresses = at[changed // access.size] * access.size + changed % access.size
                if any(contested >> address & 1 for address in addresses.tolist()):
                    raise Fault("shared memory written by two warps, with no barrier")
            earlier |= access.by_warp[warp]
