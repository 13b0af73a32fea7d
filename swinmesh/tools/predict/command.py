"""Running a model on images, and writing a record for each."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from swinmesh.checkpoint import run_dir
from swinmesh.configs.schema import Config
from swinmesh.data.batches import EvalFeed
from swinmesh.data.dataset import image_files
from swinmesh.data.loading.pixel_checks import check_pixels
from swinmesh.data.pictures import pictures
from swinmesh.data.storage.source import Source
from swinmesh.engine.precision import Precision
from swinmesh.engine.tasks.base import OWN, Task, drawn_targets, problem_of
from swinmesh.engine.tasks.multilabel import Multilabel
from swinmesh.run import memory, tasks
from swinmesh.run.pretrained import Restored, restore
from swinmesh.runtime import atomic
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.outputs import Output, with_keys
from swinmesh.runtime.text import one_line
from swinmesh.runtime.world import join
from swinmesh.swin import edits
from swinmesh.tools.predict.maps import Seen, draw, look, save

log = logging.getLogger(__name__)

IMAGES_A_THREAD, THREADS_A_WORKER = 8, 4
"""On a CPU. A larger batch is no faster, and the model would wait longer for the first."""
_OF_THE_COMMAND = "image", "task", "heatmap"


def run(config: Config) -> int:
    if not config.images:
        raise UserError("images is not set. Give images= an image file or a folder of them.")
    source = image_files(Path(config.images))
    out = _checked_out(config.out) if config.out else None

    stream, settings = sys.stdout, config.predict
    as_json = out or settings.jsonl or settings.embeddings
    with join(config.watch) as world, ExitStack() as stack:
        splits = config.splits_predictions and world.size > 1
        if not (world.is_main or splits):
            return 0
        # Standard output carries the predictions alone, so that it can be piped.
        stack.enter_context(redirect_stdout(sys.stderr))
        needs_head = not settings.embeddings or settings.heatmap
        restored = restore(config, device=world.device, needs_head=needs_head)
        stack.enter_context(memory.for_scoring())
        task, group = _task(restored, world.device), None
        if splits:
            from swinmesh.tools.predict.group import Group  # Its imports are slow.

            group = Group(restored, task, world)
            if not world.is_main:
                group.follow()
                return 0
            log.info(f"Layout: {group.model.layout}")
        elif config.given & {"nproc", "parallel.tp"} and not config.is_whole_recipe:
            log.warning(
                "predict runs on one rank, unless nproc equals parallel.tp and it makes neither "
                "embeddings nor heat maps."
            )
        if (given := Path(config.images).expanduser()).is_dir() or given.is_file():  # Not a pipe.
            check_pixels([source], restored.config.data)
        upright = config.data.exif if "data.exif" in config.given else True
        if out:
            draft = stack.enter_context(atomic.replacing(out))
            stream = stack.enter_context(draft.open("w", encoding="utf-8"))
        count = 0
        for record in _records(restored, task, source, world.device, upright, group):
            print(json.dumps(record) if as_json else _text(record), file=stream)
            count += 1
        if group:
            group.close()
        if not count:
            raise UserError(f"No image could be read from images={config.images}.")
        if out:
            stream.flush()  # A full disk must show before the log reports success.
        if settings.heatmap:
            log.info(f"The heat maps are in {config.run.dir}.")
        if out or count < len(source):
            where = f" into {out}" if out else ""
            log.info(f"Predicted {count:,} of {len(source):,} images{where}.")
    return 0


def _checked_out(name: str) -> Path:
    out = Path(name).expanduser()
    if out.suffix != ".jsonl" or out.is_dir() or not out.parent.is_dir():
        raise UserError(f"out={out}: predict writes a .jsonl file, in a folder that exists.")
    if out.name == "metrics.jsonl":
        raise UserError(f"out={out}: a run keeps its history under that name. Choose another.")
    kinds = with_keys("image", "top"), with_keys("image", "task")
    Output(out, lambda path: any(is_kind(path) for is_kind in kinds), "out").check()
    return out


def _task(restored: Restored, device: torch.device) -> Task:
    config, task, classes = restored.config, restored.task, restored.classes.names
    if len(classes) == 1 and problem_of(task) == "classify":
        task = Multilabel()
    if config.model.decoder and config.predict.heatmap:
        raise UserError("A heat map explains a class or a number, and this model gives pixels.")
    if not classes and config.predict.embeddings:
        return task  # No output is read, so it need not fit the model.
    return tasks.for_scoring(task, config, restored.weights, classes, device)


def _records(
    restored: Restored,
    task: Task,
    source: Source,
    device: torch.device,
    upright: bool,
    group: Callable[[Tensor], Tensor] | None,
) -> Iterator[dict[str, Any]]:
    config, model = restored.config, restored.model.to(device).requires_grad_(False)
    classes = restored.classes.names
    at_once = 1 if group else config.train.batch_size  # An image that is split is a large one.
    if device.type == "cpu":
        at_once = min(at_once, IMAGES_A_THREAD * torch.get_num_threads())
    at_once, workers = config.train.micro_batch_size or at_once, config.data.workers
    if workers is None and device.type == "cpu" and len(source) > at_once:
        # Without a backward pass, decoding is no longer a small part of the work.
        workers = -(-torch.get_num_threads() // THREADS_A_WORKER)
    precision = Precision.choose(config.train.precision, device)
    feed = EvalFeed(
        source,
        config.data.for_scoring().model_copy(update={"exif": upright, "workers": workers}),
        indices=range(len(source)),
        batch_size=min(len(source), at_once),
        device=device,
        dtype=precision.dtype,
    )
    settings, (_, swin) = config.predict, edits.find_swin(model)
    draws = config.model.decoder and not settings.embeddings  # Those are of the whole image.
    if (problem := problem_of(task)) == "multilabel":
        log.info("Each of this head's logits is a yes or no, so the probabilities are sigmoids.")

    def place_of(sample: int) -> Path:
        stem = Path(source.name(sample)).stem[:100]
        return run_dir.make(Path(config.run.dir)) / f"{sample}-{stem}.png"

    with closing(feed):
        for batch in filter(lambda batch: len(batch.images), feed):
            targets = drawn_targets(task, batch.images) if draws else batch.labels
            with precision.autocast():
                wanted = settings.embeddings, task.explained_output if settings.heatmap else None
                if group:
                    seen = Seen(group(batch.images))
                else:
                    with edits.handing(swin, task.model_inputs(targets) if draws else {}):
                        seen = look(model, batch.images, *wanted)
            if not seen.logits.isfinite().all():
                raise UserError("The model's outputs are not finite. Try train.precision=fp32.")
            outputs = seen.logits.to(precision.dtype if problem == OWN else torch.float64)
            said: list[dict[str, Any]] = [{"top": []}] * len(outputs)  # Weights without a head.
            if draws and (made := task.pictures(outputs, targets, batch.images)) is not None:
                said = [{"picture": str(place_of(sample))} for sample in batch.indices.tolist()]
                for own, picture in zip(said, pictures(made, config.data), strict=True):
                    save(Image.fromarray(picture), Path(own["picture"]))
            elif classes:
                said = task.prediction_records(outputs, classes, settings.top)
            for place, (sample, own) in enumerate(zip(batch.indices.tolist(), said, strict=True)):
                record = {"image": source.name(sample), "task": problem} | own
                if seen.embeddings is not None:
                    record["embedding"] = seen.embeddings[place].tolist()
                if seen.heat is not None:
                    path = place_of(sample)
                    save(draw(batch.images[place], seen.heat[place], config.data), path)
                    record["heatmap"] = str(path)
                yield record


def _text(record: dict[str, Any]) -> str:
    rows = [record["image"]]
    rows += (f"  {c['probability']:6.1%}  {c['name']}" for c in record.get("top", ()))
    rows += (f"  {value:.6g}  {name}" for name, value in record.get("values", {}).items())
    if not record.keys() & {"top", "values"}:
        rows += (f"  {key}: {record[key]}" for key in record if key not in _OF_THE_COMMAND)
    rows += [f"  heat map: {record['heatmap']}"] if "heatmap" in record else []
    return "\n".join(map(one_line, rows))
