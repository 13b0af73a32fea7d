"""Run swinmesh and timm step by step, and report how far they differ."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from swinmesh.checkpoint import run_dir
from swinmesh.configs.schema import TOLERANCES, Config
from swinmesh.data.dataset import open_dataset
from swinmesh.engine.precision import Precision
from swinmesh.engine.settings import TaskSettings
from swinmesh.parallel.layout import Layout
from swinmesh.run import agreement, build, initial, preprocessing
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.outputs import Output, with_keys
from swinmesh.runtime.text import shell
from swinmesh.runtime.world import World, join
from swinmesh.tools.align.reference import Reference, check_size
from swinmesh.tools.align.traces import Gap, Trace, Watched, compare

log = logging.getLogger(__name__)

DEFAULT_STEPS = 20
VALUES = ("loss", "lr", "grad_norm")
KINDS = (*VALUES, "inputs", "outputs", "gradients", "weights")


def preflight(config: Config, ranks: int) -> Layout:
    """The checks that can be made before any rank starts."""
    if config.checkpoint is not None:
        raise UserError(
            "align does not read checkpoint=. To start both sides from these weights, use "
            f"model.weights={shell(config.checkpoint)}."
        )
    own = {
        "model.modify": config.model.modify,
        "task": config.task != TaskSettings.model_validate({}),
    }
    if unmatched := [key for key, is_set in own.items() if is_set]:
        raise UserError(
            f"align compares the stock model under plain cross-entropy, and timm has no twin of "
            f"your {' and '.join(unmatched)}."
        )
    if config.curriculum.phases:
        raise UserError("timm has no twin of a curriculum. Add curriculum=none to align the rest.")
    check_size(config)
    return build.check(config, ranks)


def run(config: Config) -> None:
    folder = Path(config.run.dir)
    output = Output(folder / "align.jsonl", with_keys("step", "parts_at"))
    with join() as world:
        agreement.check_launch(config, "align", world)
        layout = preflight(config, world.size)
        if config.train.precision == "auto" and world.device.type == "cpu":
            config = config.changed("train", precision="fp32")  # bf16 would hide small bugs.
        precision = Precision.choose(config.train.precision, world.device).name
        tolerance = config.align.tolerance
        tolerance = TOLERANCES[precision] if tolerance is None else tolerance
        log.info(f"Ours: {config.model.name} on {layout}, {world.device.type}, {precision}")
        with run_dir.claim(folder, world):
            world.on_main(output.check)
            lines = [_line(*step, tolerance) for step in _steps(config, layout, world)]
            lines = world.on_main(lambda: lines)
            text = "".join(map(run_dir.to_json, lines))
            world.on_main(lambda: output.write(text))

    columns = {k: [line[f"{k}_gap"] for line in lines if f"{k}_gap" in line] for k in KINDS}
    largest = {kind: max(column) for kind, column in columns.items() if column}
    log.info(f"{'largest gap':<38}{_cells(largest)}\nEach step is in {output.path}.")
    if first := next((line for line in lines if line["parts_at"]), None):
        advice = (
            "" if precision == "fp64" else " Rounding alone can do that: try train.precision=fp64."
        )
        raise UserError(
            f"swinmesh and timm part in step {first['step']}, first at {first['parts_at']}: the "
            f"gap is {first['parts_by']:.1e}, and align.tolerance={tolerance:g}.{advice}"
        )
    if "gradients" not in largest:
        raise UserError(
            "Every step overflowed in fp16 and was skipped, so no gradient was compared. Raise "
            "train.max_steps, or choose another train.precision."
        )
    log.info(
        f"Aligned with timm for {len(lines)} steps: the largest gap is "
        f"{max(largest.values()):.1e}, within align.tolerance={tolerance:g}."
    )


def _steps(config: Config, layout: Layout, world: World) -> Iterator[tuple[int, Trace, list[Gap]]]:
    """Train on every rank. Rank 0 also runs the reference, and yields each step's gaps."""
    dataset = open_dataset(config.data, seed=config.seed)
    config = preprocessing.for_images(config, dataset)
    agreement.check_data(dataset, world)
    with ExitStack() as stack:

        def closed(resource: Any) -> Any:
            return stack.enter_context(closing(resource))

        feed = closed(build.train_feed(config, dataset, layout, world))
        schedule = build.schedule(config, feed.steps_per_epoch)
        module = initial.initial_model(config, dataset.classes)
        agreement.check_model(module, None, world)
        weights = {name: weight.detach().clone() for name, weight in module.named_parameters()}
        train_step = build.train_step(config, module, layout, world)
        ours = Watched(train_step, world)
        if world.is_main:
            reference = Reference(config, weights, train_step, schedule, feed.steps_per_epoch)
            for note in reference.not_compared():
                log.warning(f"Not compared: {note}.")
            if "windows" in layout.stages:
                log.warning("Not compared: the outputs of the modules on windows.")
            # The reference has its own feed, so that a wrongly split batch is detected too.
            alone = Layout(1, 1, False, layout.stages), World(device=world.device)
            unmixed = closed(closed(build.train_feed(config, dataset, *alone)).unmixed(0))

        count = config.train.stop_at or config.train.max_steps or DEFAULT_STEPS
        batches = closed(feed.batches(0))
        log.info(f"{'':<38}relative gaps to timm in")
        headings = "".join(f"{kind.replace('_', ' '):<11}" for kind in KINDS).rstrip()
        log.info(f"{'step':<6}{'loss':<10}{'lr':<11}{'grad norm':<11}{headings}")
        for step in range(min(count, schedule.length)):
            trace = ours.step(step, schedule(step), *next(batches))
            if world.is_main:
                theirs = reference.step(step, next(unmixed), update=bool(trace.gradients))
                gaps = compare(trace, theirs, config.model)
                yield step + 1, trace, [g for g in gaps if g.kind != "lr" or reference.scheduler]


def _cells(gaps: dict[str, float]) -> str:
    return "".join(f"{gaps[k]:<11.1e}" if k in gaps else f"{'-':<11}" for k in KINDS).rstrip()


def _line(step: int, ours: Trace, gaps: list[Gap], tolerance: float) -> dict[str, Any]:
    """Show one step, and return its line of align.jsonl."""
    largest = {gap.kind: gap.size for gap in sorted(gaps, key=lambda gap: gap.size)}
    first = next((gap for gap in gaps if gap.size > tolerance), None)
    log.info(
        f"{step:<6}{ours.loss:<10.5f}{ours.lr:<11.3e}{ours.grad_norm:<11.4g}{_cells(largest)}"
        + (f"  parts at {first.place}" if first else "")
    )
    return (
        {"step": step}
        | {key: getattr(ours, key) for key in VALUES}
        | {f"{kind}_gap": largest[kind] for kind in KINDS if kind in largest}
        | {"parts_at": first.place if first else None, "parts_by": first.size if first else None}
    )
