"""The number formats and roundings that numpy lacks."""

import numpy as np

SMALLEST = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126}
"""The smallest normal numbers."""


def widen(bits, kind):
    """As fp32. Packed halves become neighbours along the last axis."""
    if kind == "tf32":
        return (bits.view(np.uint32) & 0xFFFFE000).view(np.float32)
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def narrow(values, kind):
    """The bits of the nearest f16 or bf16, with ties to even."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FFF
    return rounded


def flush(values, kind):
    """Subnormal numbers become zeros."""
    return values * (np.abs(values) >= SMALLEST[kind])


def saturate(values):
    """Clamp to [0, 1]. NaN becomes 0."""
    return np.fmin(np.fmax(values, 0), 1)


def round_towards(exact, mode):
    """From fp64 to fp32: towards zero (rz), minus infinity (rm) or plus infinity (rp)."""
    nearest = exact.astype(np.float32)
    goal = np.float32({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
    too_far = np.where(exact > goal, nearest > exact, nearest < exact)
    return np.where(too_far, np.nextafter(nearest, goal), nearest)
