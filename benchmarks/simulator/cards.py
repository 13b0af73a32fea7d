"""The simulated cards, and the two scenarios that bracket each result."""

from typing import NamedTuple


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    ghz: float
    dram: float
    """Terabytes a second."""
    l2: float
    """Terabytes a second."""
    cache: float
    """The bytes of L2 that keep one kernel's output for the next."""
    near: int
    """Cycles for a load from L2."""
    far: int
    """Cycles for a load from DRAM."""
    shared: int
    """KiB for each multiprocessor."""
    warps: int
    fma: float
    """Cycles for which a warp's fp32 instruction takes its pipe."""
    hmma: float
    """The same for a 16 x 8 x 16 product."""
    blas: float
    """cuBLAS's TFLOP/s."""


CARDS = {
    "H100": Card(90, 132, 1.83, 3.0, 8.0, 25e6, 260, 620, 228, 64, 1, 6.5, 700),
    "A100": Card(80, 108, 1.41, 1.8, 4.5, 20e6, 220, 520, 164, 64, 2, 8, 265),
    "4090": Card(89, 128, 2.65, 0.94, 5.0, 48e6, 280, 620, 100, 48, 1, 32, 168),
}


class Scenario(NamedTuple):
    rate: float
    """The factor on bandwidths and on cuBLAS, and on Hopper's clock."""
    latency: float
    keeps: bool
    """Whether tensors that fit in L2 stay there between kernels."""
    gap: float
    """Microseconds between kernels."""
    waste: float
    """The exponent on the share of the bandwidth that a library's kernel reaches."""

    def cached(self, sizes: list[float], card: Card) -> float:
        """The bytes that a kernel need not move to or from DRAM: half of what fits in L2."""
        fitting = sum(size for size in sizes if size <= card.cache)
        return min(fitting / 2, card.cache) if self.keeps else 0


GOOD = Scenario(rate=1.0, latency=1.0, keeps=True, gap=1.5, waste=1.0)
BAD = Scenario(rate=0.9, latency=1.4, keeps=False, gap=3.0, waste=1.4)
