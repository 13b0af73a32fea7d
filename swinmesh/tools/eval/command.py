"""`swinmesh eval`"""

import json
import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swinmesh.checkpoint import run_dir
from swinmesh.checkpoint.files import is_ours, saved
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.configs.schema import Config
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.pixel_checks import check_pixels
from swinmesh.data.targets.base import Classes
from swinmesh.engine.evaluation import Feed, evaluate
from swinmesh.engine.metrics import LOSS, in_words
from swinmesh.engine.precision import Precision
from swinmesh.engine.task_state import TaskState
from swinmesh.engine.tasks.base import Scored, Task, has_own_scores, problem_of
from swinmesh.parallel.model import ParallelModel
from swinmesh.run import agreement, build, identity, memory, tasks
from swinmesh.run.own_code import Objects
from swinmesh.run.pretrained import Restored, chooses_data, preprocessing, restore
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.world import World, join, leave_to_watchdog
from swinmesh.tools.eval import reports
from swinmesh.tools.eval.data import is_imagenet_1k, open_validation, restricts_classes

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    with join(config.watch) as world:
        score(config, Objects(), world)
    return 0


def score(config: Config, objects: Objects, world: World) -> dict[str, Any]:
    """What `result.json` holds: with several checkpoints, the last one's result."""
    agreement.check_launch(config, "eval", world)
    sources = world.on_main(lambda: _sources(config))
    load = partial(restore, config, model=objects.model, task=objects.task, device=world.device)
    restored = load(sources[0])
    has_data = objects.val_data is not None or chooses_data(config)
    if restored.weights.metadata.config is None and not has_data:
        raise UserError(
            f"{config.checkpoint} does not say what to score it on. Add data=imagenet (or "
            f"folder, cifar10, cifar100){'' if config.data.root else ' and data.root=DIR'}."
        )
    if restored.weights.metadata.val_from_python and not (
        has_data or config.data.location or config.eval.split == "test"
    ):
        raise UserError(
            "This run's validation data came from Python, and is not stored with it. Pass it to "
            "swinmesh.evaluate as val_data=, or name files instead: data=folder data.root=DIR."
        )
    if only_1k := restored.classes.is_22k and is_imagenet_1k(restored, objects.val_data):
        restored = load(sources[0], only_1k=True)
    _check_keys(restored)
    settled, names = restored.config, restored.classes.names
    task = tasks.for_scoring(restored.task, settled, restored.weights, names, world.device)
    agreement.check_keys(settled, "eval", world)
    layout = build.scoring_layout(settled, restored.model, world, settled.train.micro_batch_size)
    dataset = open_validation(restored, objects.val_data)
    agreement.check_data(dataset, world)
    check_pixels([dataset.val], settled.data)
    folder, places = world.on_main(lambda: _places(config, task, sources))
    log.info(f"Data: {replace(dataset, train=None)}")
    restricted = restricts_classes(restored, dataset)

    if layout.sharded:
        log.info(f"Layout: {layout}")

    results, state = [], TaskState(task, world) if has_own_scores(task) else None
    with closing(build.eval_feed(settled, dataset, layout, world)) as feed:
        # The ranks agree on the loader as they open it, so it is known only now.
        arithmetic = identity.arithmetic(settled, world.device, scoring=True)
        decoder = ", with the hardware decoder" if arithmetic["hardware_decoder"] == "on" else ""
        log.info(f"Loader: {arithmetic['loader']}{decoder}; {arithmetic['precision']}")
        for index, (source, place) in enumerate(zip(sources, places, strict=True)):
            if index:
                restored = load(source, only_1k=only_1k)
            feed.resize(restored.config.data.size)  # It varies over a curriculum.
            if state and restored.weights.metadata.config is not None:
                state.load_for_metrics(Checkpoint(Path(restored.weights.source)).tensors("task"))
            agreement.check_model(restored.model, None, world)
            with memory.for_scoring():
                model = ParallelModel(restored.model, layout, world.device)
                if world.size > 1:
                    leave_to_watchdog(model.mesh)
                result = _score(restored, model, task, dataset, restricted, feed, world, place)
                results.append(result)
    if world.is_main and config.eval.all_checkpoints:
        reports.write_summary(results, task, folder)
        _tabulate(results, task)
    log.info(f"The results are in {folder}.")
    return json.loads(run_dir.to_json(results[-1]))


def _check_keys(restored: Restored) -> None:
    weights, settings = restored.weights, restored.config.eval
    if not isinstance(restored.task.target_kind, Classes):
        if settings.restrict_classes or settings.class_order:
            raise UserError(
                "eval.restrict_classes and eval.class_order need one class for each image, and "
                f"task={problem_of(restored.task)} has not. Leave them out."
            )
    elif weights.num_classes == 1 and weights.metadata.config is None:
        raise UserError(
            f"{weights.source} has one logit, so it would be right about every image. To score it "
            "on a column of a list, add task=multilabel or task=regress. `swinmesh predict` gives "
            "this head's probability."
        )


def _sources(config: Config) -> list[str]:
    """What to score. One rank decides, because a run that is training keeps adding checkpoints."""
    source = config.checkpoint or ""
    checkpoints = [str(path) for path in saved(Path(source).expanduser())] if source else []
    if config.eval.all_checkpoints and not checkpoints:
        raise UserError(
            "eval.all_checkpoints=true needs checkpoint= to be a run directory with checkpoints, "
            f"not {source or 'empty'}."
        )
    return checkpoints if config.eval.all_checkpoints else checkpoints[-1:] or [source]


def _places(config: Config, task: Task, sources: list[str]) -> tuple[Path, list[Path]]:
    """The folder for the results, and that for each source's, once nothing is in their way."""
    folder = _folder(config)
    places = [folder]
    if config.eval.all_checkpoints:
        reports.check_summary(folder)
        places = [folder / Path(source).name for source in sources]
    for place in places:
        reports.check_reports(place, task, config.eval)
    return folder, places


def _folder(config: Config) -> Path:
    folder = Path(config.run.dir)
    if config.eval.split == "test" and not config.given & {"run.dir", "hydra.run.dir"}:
        source = Path(config.checkpoint or "").expanduser()
        if home := next((p for p in (source, *source.parents[:2]) if saved(p)), None):
            folder = home / folder.name.replace("eval", "test")
    # Never write over a training run's result, or into its checkpoints, which may be pruned.
    inside = (above.parent for above in (folder, *folder.parents) if above.name == "checkpoints")
    folder = next((above for above in inside if (above / "metrics.jsonl").exists()), folder)
    while is_ours(folder) or (folder / "config.yaml").exists():
        folder /= "eval"
    return run_dir.make(folder)


def _score(
    restored: Restored,
    model: ParallelModel,
    task: Task,
    dataset: Dataset,
    restricted: bool,
    feed: Feed,
    world: World,
    folder: Path,
) -> dict[str, Any]:
    config, weights = restored.config, restored.weights
    precision = Precision.choose(config.train.precision, world.device)
    absent = np.bincount(dataset.val.labels, minlength=len(dataset.classes)) == 0
    share = -(-config.train.batch_size // model.layout.dp)
    fields, samples, rows, _ = evaluate(
        model,
        feed,
        world,
        precision,
        task,
        ruled_out=torch.from_numpy(absent) if restricted else None,
        micro_batch=config.train.micro_batch_size or max(model.layout.least_images, share),
    )
    build.check_skipped(config, dataset)(fields["skipped"])
    fields |= {"split": dataset.split, "copies": dataset.copy_count}
    result = fields | {
        "checkpoint": weights.source,
        "step": weights.metadata.step,
        "ema": config.eval.ema,
        "restrict_classes": restricted,
        "preprocessing": preprocessing(config),
        **identity.arithmetic(config, world.device, scoring=True),
    }
    kind = ", EMA weights" if config.eval.ema else ""
    log.info(f"Swin {config.model.name}{kind}: {in_words(fields, task.score_fields)}")
    if world.is_main:
        scored = Scored(rows, dataset.classes, lambda: map(dataset.val.name, samples.tolist()))
        reports.write_reports(result, scored, task, config.eval, run_dir.make(folder))
    return result


def _tabulate(results: list[dict[str, Any]], task: Task) -> None:
    metrics = dict.fromkeys([*task.score_fields[:2], LOSS])
    rows = [["step", *(metric.name for metric in metrics), "count"]]
    rows += ([r["step"], *(m.text(r[m.name]) for m in metrics), r["count"]] for r in results)
    ends = ["checkpoint", *(result["checkpoint"] for result in results)]
    sizes = [result["preprocessing"]["image_size"] for result in results]
    if any(size != sizes[0] for size in sizes):
        ends[1:] = (f"{end}  at {size} px" for end, size in zip(ends[1:], sizes, strict=True))
    lines = ("".join(f"{cell:>9}" for cell in row) for row in rows)
    log.info("\n".join(map("{}  {}".format, lines, ends)))
