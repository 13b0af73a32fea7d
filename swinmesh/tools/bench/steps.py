"""The parts that time a model on one device."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from swinmesh.engine.precision import Precision
from swinmesh.parallel.world import World
from swinmesh.swin.fused.candidates import unsupported
from swinmesh.swin.settings import Recompute
from swinmesh.tools.bench.contenders import OURS, Setup, Step, label
from swinmesh.tools.bench.timing import Row, Work, compare, race, square_product, warm_up
from swinmesh.tools.wiring import build


def _entries(setup: Setup, libraries: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    for library in libraries:
        for compiled in (False, True) if setup.config.bench.compile else (False,):
            yield label(library, compiled), library, compiled


def _graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _race_steps(setup: Setup, models: dict[str, nn.Module], peers: Iterable[str]) -> list[Row]:
    steps = {name: Step(model, setup) for name, model in models.items()}
    warm_up(steps)
    recompiles = dict.fromkeys(steps, 0)

    def watched(name: str) -> None:
        before = _graphs()
        steps[name]()
        recompiles[name] += _graphs() - before

    costs = {name: step.costs() for name, step in steps.items()}
    contenders: dict[str, Work] = {name: partial(watched, name) for name in steps}
    # The product is timed in every round too, so that one slow moment cannot lower its rate.
    contenders["product"], flops = square_product(setup.device, setup.precision.products)
    times = race(contenders, setup.config.bench.rounds, World(device=setup.device))
    rate = flops / min(times.pop("product").wall)
    rows = compare({name: own.wall for name, own in times.items()}, setup.batch_size, peers)
    for row in rows:
        row |= costs[row["name"]] | {"recompiles": recompiles[row["name"]], "product_rate": rate}
        row["held_bytes_per_image"] = row.pop("held_bytes") / setup.batch_size
        row["product_share"] = row["flops"] * row["images_per_second"] / setup.batch_size / rate
    return rows


def train(setup: Setup) -> list[Row]:
    models = {
        name: setup.model(library, compiled)
        for name, library, compiled in _entries(setup, (OURS, *setup.peers))
    }
    return _race_steps(setup, models, [name for name, *_ in _entries(setup, setup.peers)])


def techniques(setup: Setup) -> list[Row]:
    """Our step as `train` would run it here, and the same with one setting changed."""
    config, size = setup.config, setup.config.model
    # `auto` stands for the fused form's own attention, which is `matmul` or `triton`.
    backends = ["sdpa", "matmul"] if setup.device.type == "cuda" else ["sdpa"]
    can_fuse = setup.device.type == "cuda" and not unsupported(setup.device)
    choices = [
        ("model.kernels", size.kernels, ["fused", "plain"] if can_fuse else ["plain"]),
        ("model.drop_mode", size.drop_mode, ["skip", "multiply"]),
        ("train.recompute", config.train.recompute, get_args(Recompute)),
        ("model.attention", size.attention, backends),
    ]
    compiled = build.compiles(config, setup.device)
    models = {label(OURS, compiled): setup.model(OURS, compiled)}
    for key, current, values in choices:
        for value in values:
            if value != current:
                change: dict[str, Any] = {key.partition(".")[2]: value}
                models[f"{key}={value}"] = setup.model(OURS, compiled, **change)
    return _race_steps(setup, models, [label(OURS, compiled)])


@torch.inference_mode()
def _infer(model: nn.Module, images: Tensor, precision: Precision) -> None:
    with precision.autocast():
        model(images)


def inference(setup: Setup) -> list[Row]:
    images, _ = setup.batch()
    contenders = {
        name: partial(_infer, setup.model(library, compiled).eval(), images, setup.precision)
        for name, library, compiled in _entries(setup, (OURS, *setup.peers))
    }
    warm_up(contenders)
    times = race(contenders, setup.config.bench.rounds, World(device=setup.device))
    peers = [name for name, *_ in _entries(setup, setup.peers)]
    return compare({name: own.wall for name, own in times.items()}, setup.batch_size, peers)
