"""Checks of compiled Triton kernels that need no GPU.

`emulate` executes a kernel's PTX on the CPU. `buffers.faults` reads its TTGIR, which is quicker.
"""

from tests.ptx.fault import Fault
from tests.ptx.launching import emulate

__all__ = ["Fault", "emulate"]
