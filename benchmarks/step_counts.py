"""The FLOPs, copies and operators of the eager training steps that `swinmesh bench` times.

python -m benchmarks.step_counts model=tiny bench.batch_size=32
"""

import numpy as np
import torch

from benchmarks import command_line
from benchmarks.counting.operators import Operators
from swinmesh.configs.schema import Config
from swinmesh.runtime.world import World, join
from swinmesh.swin.fused import product_choice
from swinmesh.swin.fused.products import MM
from swinmesh.tools.bench import steps, timing
from swinmesh.tools.bench.contenders import Setup, Step
from swinmesh.tools.bench.timing import Row, Work, race, warm_up

COLUMNS: list[timing.Field] = [
    ("flops", "GFLOP", lambda count: f"{count / 1e9:,.1f}"),
    ("product_share", "matmul\nshare", "{:.0%}".format),
    ("copied_bytes", "copied\nMiB", lambda count: f"{count / 2**20:,.0f}"),
    ("kernels", "kernels", "{:,}".format),
]


def measure(config: Config) -> list[Row]:
    with join() as world:
        setup = Setup(config, world.device)
    models = {peer: setup.model(peer, compiled=False) for peer in setup.peers}
    models = steps.variants(setup, compiled=False) | models
    every = {name: Step(model, setup) for name, model in models.items()}
    warm_up(every)
    # The product is timed in every round too, so that one slow moment cannot lower its rate.
    product, flops = _square_product(setup.device, setup.precision.products)
    times = race({**every, "product": product}, config.bench.rounds, World(device=setup.device))
    rate = flops / min(times["product"])
    return [_row(name, step, np.median(times[name]), rate) for name, step in every.items()]


def _row(name: str, step: Step, seconds: float, rate: float) -> Row:
    with Operators() as seen:
        step.finish(step.typical_forward())
    return {
        "name": name,
        "flops": seen.flops,
        "product_rate": rate,
        "product_share": seen.flops / rate / seconds,
        "copied_bytes": seen.copied_bytes,
        "kernels": seen.kernels,
    }


def _square_product(device: torch.device, dtype: torch.dtype) -> tuple[Work, int]:
    """A matrix product that is large enough to reach the device's full rate, and its FLOPs."""
    # On a CPU, rows of a power of two compete for the same cache lines.
    side = 8192 if device.type == "cuda" else 1200
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    routine = MM
    if device.type == "cpu":
        routine = product_choice.choose(dtype, side, "latency", timed=True).forward
    packed = routine.pack(right)
    return lambda: routine.linear(left, packed), 2 * side**3


def show(rows: list[Row]) -> None:
    timing.show(rows, COLUMNS)
    rate = rows[0]["product_rate"] / 1e9
    print(f"The share is of {rate:,.0f} GFLOP/s, which a large matrix product reaches here.")


if __name__ == "__main__":
    command_line.main(__doc__, measure, show)
