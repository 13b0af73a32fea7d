"""`swinmesh check-data`: read every image, and report what is there and what is wrong."""

import json
import logging
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from rich.progress import MofNCompleteColumn
from rich.table import Table
from rich.text import Text

from swinmesh.checkpoint import run_dir
from swinmesh.configs.schema import Config
from swinmesh.data.batches import TrainFeed
from swinmesh.data.dataset import Dataset, NoTrainingSplit, open_dataset
from swinmesh.data.decoding.bands import decode_bands
from swinmesh.data.decoding.decode import as_picture
from swinmesh.data.loading.moments import Moments
from swinmesh.data.loading.pixel_checks import Auditor
from swinmesh.data.loading.sampler import shuffled, step_samples
from swinmesh.data.loading.workers import Workers
from swinmesh.data.pictures import pictures
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Source, View
from swinmesh.run import preprocessing, tasks
from swinmesh.runtime import outputs, plugins
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.outputs import Output
from swinmesh.runtime.ranks import cores_each
from swinmesh.runtime.terminal import console, progress
from swinmesh.runtime.text import one_line
from swinmesh.runtime.watchdog import Watchdog

log = logging.getLogger(__name__)

_CHUNK = 256
_SHOWN = 20
_PICTURES = 8
_MOST_BANDS = 32
_SIDE = 512
_DPI = 112


@dataclass
class _Audit:
    source: Source
    damaged: dict[int, str] = field(default_factory=dict)
    odd: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    checksums: dict[bytes, int] = field(default_factory=dict)
    moments: Moments | None = None


def run(config: Config) -> None:
    with Watchdog(config.watch):
        _check(config)


def _check(config: Config) -> None:
    if config.augment.transform is not None:  # A typo should not wait for the last image.
        plugins.resolve(config.augment.transform, "augment.transform")
    target = tasks.without_teacher(config).target_kind
    opened = partial(open_dataset, config.data, seed=config.seed, target=target, test=True)
    try:
        dataset = opened()
    except NoTrainingSplit:
        dataset = opened(train=False)
    config = preprocessing.for_images(config, dataset)
    folder = run_dir.make(Path(config.run.dir))
    findings = Output(folder / "data.json", outputs.with_keys("layout", "odd", "in_both_splits"))
    picture = Output(folder / "samples.png", outputs.plot(findings, _DPI))
    findings.check()
    picture.check()
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    audits = {name: _audit(name, s, config.data) for name, s in splits.items() if s is not None}
    classes = dataset.classes
    statistics = {name: target.statistics(audit.source, classes) for name, audit in audits.items()}
    counts = {name: np.array(own.pop("counts")) for name, own in statistics.items()}
    odd: dict[str, list[str]] = defaultdict(list)
    for audit in audits.values():
        for remark, samples in audit.odd.items():
            odd[remark] += map(audit.source.name, samples)
    damaged = {a.source.name(n): why for a in audits.values() for n, why in a.damaged.items()}
    train, val = audits.get("train"), audits["val"]
    copies = [_audit("copies", s, config.data) for s in (*dataset.copies, *dataset.test_copies)]
    shared = [
        [first.source.name(first.checksums[checksum]), second.source.name(sample)]
        for first, second in combinations([*audits.values(), *copies], 2)
        for checksum, sample in second.checksums.items()
        if checksum in first.checksums
    ]
    report: dict[str, Any] = {
        "layout": dataset.format,
        "keys": dataset.keys,
        "counts": {name: dict(zip(classes, c.tolist(), strict=True)) for name, c in counts.items()},
        "statistics": statistics,
        "bands": {n: _bands(a.moments, config.data) for n, a in audits.items() if a.moments},
        "odd": odd,
        "damaged": damaged,
        "in_both_splits": shared,
    }
    findings.write(json.dumps(report, indent=1, ensure_ascii=False))

    log.info("Format: %s", dataset.format)
    if dataset.keys:
        log.info("As keys: %s", dataset.keys)
    scored = {"val": dataset.split} if dataset.split == "test" else {}
    totals = [len(audit.source) for audit in audits.values()]
    _print_counts(classes, {scored.get(name, name): own for name, own in counts.items()}, totals)
    if "mean" in (first := next(iter(statistics.values()))):
        moments = zip(classes, first["mean"], first["std"], strict=True)
        _print_list(
            "Means",
            [f"{name}: {mean:.5g} ± {std:.5g}" for name, mean, std in moments if mean is not None],
        )
    for split, bands in report["bands"].items():
        _print_bands(split, bands)
    if config.data.sampler == "balanced" and "train" in counts:
        _print_balance(counts["train"])
    log.info("Odd files, which are read all the same: %d", len(set().union(*odd.values())))
    for remark, names in odd.items():
        log.info("  %s (%d): %s", remark, len(names), first_few(names))
    _print_list("Damaged files", [f"{name}: {reason}" for name, reason in damaged.items()])
    if copies:
        log.info("Copies that count in no score: %d", sum(len(audit.source) for audit in copies))
    _print_list("In both splits", [f"{first} = {second}" for first, second in shared])
    log.info("The whole report is in %s", findings.path)
    if drawn := _draw_samples(config, dataset, train or val):
        picture.write(drawn)
        log.info("Samples before and after augmentation are in %s", picture.path)
    if damaged and config.data.bad_files == "error":
        raise UserError(
            f"{len(damaged)} files are damaged, and data.bad_files=error: {first_few(damaged)}. "
            "Mend or remove them."
        )


def _audit(title: str, source: Source, data: DataSettings) -> _Audit:
    audit = _Audit(source)
    chunks = [range(len(source))[start : start + _CHUNK] for start in range(0, len(source), _CHUNK)]
    count = data.workers
    if count is None:
        count = cores_each() if source.encoded and len(chunks) > 1 else 0
    workers = Workers(Auditor(source, data), list, count)
    with closing(workers), progress(MofNCompleteColumn()) as bar:
        task = bar.add_task(f"Reading {title}", total=len(source))
        for chunk, findings in zip(chunks, workers.map(chunks), strict=True):
            for sample, (checksum, remarks, moments) in zip(chunk, findings, strict=True):
                if checksum is None:
                    audit.damaged[sample] = remarks[0]
                    continue
                audit.checksums.setdefault(checksum, sample)
                if moments:
                    audit.moments = audit.moments + moments if audit.moments else moments
                for remark in remarks:
                    audit.odd[remark].append(sample)
            bar.advance(task, len(chunk))
    return audit


def _bands(moments: Moments, data: DataSettings) -> list[dict[str, Any]]:
    """In the files' own units. A band without any data has no values."""
    rows = []
    for at, number in enumerate(data.band_numbers):
        count, keys = moments.count[at], ("least", "most", "mean", "std")
        values = {key: getattr(moments, key)[at] if count else None for key in keys}
        rows.append({"band": number, **values, "missing": 1 - count / moments.pixels})
    return rows


def _print_bands(split: str, bands: list[dict[str, Any]]) -> None:
    table = Table(f"band in {split}", box=None, pad_edge=False)
    for header in ("least", "most", "mean", "deviation", "no data"):
        table.add_column(header, justify="right")
    for number, *values, missing in (band.values() for band in bands):
        cells = ("" if value is None else f"{value:.6g}" for value in values)
        table.add_row(str(number), *cells, f"{100 * missing:.3g} %")
    console.print(table)


def _print_counts(
    classes: tuple[str, ...], counts: dict[str, np.ndarray], totals: list[int]
) -> None:
    table = Table("class", box=None, pad_edge=False)
    for split in counts:
        table.add_column(split, justify="right")
    shown = list(range(len(classes)))
    if len(classes) > _SHOWN:
        by_size = np.argsort(sum(counts.values()), kind="stable").tolist()
        shown = by_size[: _SHOWN // 2] + by_size[-_SHOWN // 2 :]
        table.columns[0].header = "smallest and largest classes"
    for label in shown:
        table.add_row(
            Text(one_line(classes[label])), *(str(split[label]) for split in counts.values())
        )
    table.add_row(f"all {len(classes)} classes" if classes else "images", *map(str, totals))
    console.print(table)
    for split, sizes in counts.items():
        if absent := [classes[label] for label in np.flatnonzero(sizes == 0)]:
            log.info("Classes with no image in %s: %s", split, first_few(absent))


def _print_balance(counts: np.ndarray) -> None:
    sizes = counts[counts > 0]
    log.info(
        "data.sampler=balanced: an epoch draws each class about %.0f times, which is %.2g times "
        "for an image of the largest class and %.3g for one of the smallest.",
        sizes.mean(),
        sizes.mean() / sizes.max(),
        sizes.mean() / sizes.min(),
    )


def _print_list(title: str, lines: list[str]) -> None:
    log.info("%s: %d", title, len(lines))
    for line in lines[:_SHOWN]:
        log.info("  %s", line)
    if len(lines) > _SHOWN:
        log.info("  and %d more", len(lines) - _SHOWN)


def _draw_samples(config: Config, dataset: Dataset, audit: _Audit) -> bytes | None:
    """Draw a few whole images as they are, augmented, and mixed, with the run's own loader."""
    data, seed, source = config.data, config.seed, audit.source
    whole = np.delete(np.arange(len(source)), list(audit.damaged))
    count = min(_PICTURES, len(whole) // 2 * 2)
    if not count:
        return None
    rows = whole[shuffled(seed, 0, np.arange(count), len(whole))]
    chosen = View(source, source.labels[rows], rows)
    feed = TrainFeed(
        replace(dataset, train=chosen),
        # Under the uniform sampler, one batch shows each of the chosen images once.
        data.model_copy(update={"workers": 0, "sampler": "uniform"}),
        config.augment,
        config.mixup,
        batch_size=count,
        share=range(count),
        seed=seed,
        label_smoothing=0.0,
        device=torch.device("cpu"),
        dtype=torch.float32,
    )
    with closing(feed):
        stages = {"augmented": next(feed.unmixed(0)).images}
        if config.mixup.enabled:
            stages["mixed"] = next(feed.batches(0))[0]

    shown = {title: pictures(images, data) for title, images in stages.items()}
    band_rows = -(-min(len(data.mean), _MOST_BANDS) // count) if data.is_bands else 0
    rows_below = len(stages) + band_rows
    figure = Figure(figsize=(2 * count, 2 * rows_below + 2.3), dpi=_DPI, layout="constrained")
    axes = figure.subplots(1 + rows_below, count, subplot_kw={"xticks": [], "yticks": []})
    samples = step_samples(seed, 0, count, count, range(count))[1].tolist()
    for column, sample in enumerate(samples):
        picture = _as_stored(chosen.read(sample), data)
        picture.thumbnail((_SIDE, _SIDE))
        axes[0, column].imshow(np.asarray(picture))
        caption = dataset.target.caption(chosen.targets[sample], dataset.classes)
        axes[0, column].set_title(one_line(caption[:20]), parse_math=False)
        for row, images in enumerate(shown.values(), 1):
            axes[row, column].imshow(images[column])
    for row, title in enumerate(["as stored", *stages]):
        axes[row, 0].set_ylabel(title)
    if band_rows:
        _draw_bands(axes[-band_rows:].ravel(), chosen.read(samples[0]), data)
    return outputs.render(figure)


def _as_stored(content: bytes | np.ndarray, data: DataSettings) -> Image.Image:
    if not data.is_bands:
        return as_picture(content, data)
    bands = decode_bands(content, data)
    first = zip(bands.floats(), data.mean[:3], data.std, strict=False)
    image = np.array([(plane / bands.white - mean) / std for plane, mean, std in first])
    return Image.fromarray(pictures(torch.from_numpy(image)[None], data)[0])


def _draw_bands(axes: np.ndarray, content: bytes | np.ndarray, data: DataSettings) -> None:
    """Each band of one image by itself, with its missing pixels in red."""
    planes, colours = decode_bands(content, data).floats(), colormaps["gray"].with_extremes(bad="r")
    for own, number, plane in zip(axes, data.band_numbers, planes, strict=False):
        step, known = -(-max(plane.shape) // _SIDE), plane[~np.isnan(plane)]
        low, high = np.percentile(known, [1, 99]) if known.size else (0, 1)
        own.imshow(plane[::step, ::step], cmap=colours, vmin=low, vmax=high)
        own.set_title(f"band {number}")
    axes[0].set_ylabel("the first image")
    for spare in axes[len(data.mean) :]:
        spare.set_axis_off()
