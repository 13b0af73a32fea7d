"""The trials' scores: means over seeds, and each key's effect from paired trials."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from swinmesh.tools.sweep.costs import Cost, evaluations

Status = Literal["finished", "failed", "interrupted", "stopped", "waiting", "pruned"]
Table = list[list[str]]
"""A row of headings, and then the rows."""

# What is reported, with its heading and decimals. All but the best are keys of result.json.
SCORES = {
    "top1": ("top-1 %", 2),
    "best_top1": ("best top-1 %", 2),
    "balanced_top1": ("balanced top-1 %", 2),
    "top5": ("top-5 %", 2),
    "loss": ("val loss", 4),
    "ema_top1": ("EMA top-1 %", 2),
}
UNPAIRED = "dataset", "image_content", "left_out", "changed"
"""Columns that are no keys, and across which two scores measure different things."""


class Result(NamedTuple):
    values: dict[str, str]
    folder: Path
    status: Status
    scores: dict[str, float]
    """Empty unless the trial has finished."""
    error: str = ""


class Ranking(NamedTuple):
    """What a search adds to its report."""

    metric: str
    scores: dict[Path, float]
    """Of the finished trials, best first."""


def read_scores(folder: Path) -> dict[str, float]:
    """Empty unless the run has finished."""
    try:
        found = json.loads((folder / "result.json").read_text(encoding="utf-8"))
        scores = {key: float(found[key]) for key in SCORES if found.get(key) is not None}
        last, count = scores["top1"], int(found["count"])
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        return {}
    if found.get("best_metric", "top1") is None:  # It was scored on a split that may not choose.
        return scores | {"best_top1": last, "count": count}
    # Scores on a part of the split, or at a curriculum's smaller size, do not compete.
    alike = (
        record["top1"]
        for record in evaluations(folder)
        if (record["count"], record.get("image_size")) == (count, found.get("image_size"))
    )
    return scores | {"best_top1": max([last, *alike]), "count": count}


def _without(values: Mapping[str, str], key: str) -> tuple[tuple[str, str], ...]:
    return tuple(pair for pair in values.items() if pair[0] != key)


def by_setting(results: Sequence[Result]) -> dict[tuple[tuple[str, str], ...], list[Result]]:
    """The trials, grouped by all their values but the seed."""
    groups: dict[tuple[tuple[str, str], ...], list[Result]] = {}
    for result in results:
        groups.setdefault(_without(result.values, "seed"), []).append(result)
    return groups


def _spread(numbers: Sequence[float], decimals: int, sign: str = "") -> str:
    """Mean and sample standard deviation; one number has no deviation."""
    if not numbers:
        return ""
    mean = f"{statistics.fmean(numbers):{sign}.{decimals}f}"
    return f"{mean} ± {statistics.stdev(numbers):.{decimals}f}" if len(numbers) > 1 else mean


def reported(results: Sequence[Result]) -> list[str]:
    """Balanced top-1 is left out where it is top-1, as it is with classes of one size."""
    done = [result.scores for result in results if result.scores]
    is_shown = {
        "ema_top1": any("ema_top1" in scores for scores in done),
        "balanced_top1": any(
            abs(s.get("balanced_top1", s["top1"]) - s["top1"]) > 5e-3 for s in done
        ),
    }
    return [key for key in SCORES if is_shown.get(key, True)]


def summary(results: Sequence[Result]) -> Table:
    """One row per setting, over its seeds that have finished."""
    keys, groups = reported(results), by_setting(results)
    table = [[*dict(next(iter(groups))), "seeds", *(SCORES[key][0] for key in keys), "images"]]
    for setting, members in groups.items():
        done = [member.scores for member in members if member.status == "finished"]
        count = str(len(done)) if len(done) == len(members) else f"{len(done)} of {len(members)}"
        cells = [_spread([s[key] for s in done if key in s], SCORES[key][1]) for key in keys]
        images = " or ".join(f"{n:,}" for n in sorted({s["count"] for s in done if "count" in s}))
        table.append([*dict(setting).values(), count, *cells, images])
    return table


def ranking(results: Sequence[Result], metric: str, scores: Mapping[Path, float]) -> Table:
    """A search's finished trials, in the order of `scores`."""
    by_folder, keys = {result.folder: result for result in results}, reported(results)
    own = [] if metric.removeprefix("val_") in keys else [metric]
    table = [[*results[0].values, *own, *(SCORES[key][0] for key in keys), "images"]]
    for folder, score in scores.items():
        found = by_folder[folder].scores
        cells = [f"{found[key]:.{SCORES[key][1]}f}" if key in found else "" for key in keys]
        images = f"{found['count']:,}" if found else ""
        table.append(
            [*by_folder[folder].values.values(), *(f"{score:.4g}" for _ in own), *cells, images]
        )
    return table


def cost_table(results: Sequence[Result], by_folder: Mapping[Path, Cost]) -> Table:
    """One row per setting, as in `summary`."""
    groups = by_setting(results)
    table = [[*dict(next(iter(groups))), "top-1 %", "PFLOP", "training time, s"]]
    for setting, members in groups.items():
        if done := [member for member in members if member.folder in by_folder]:
            spent = [by_folder[member.folder] for member in done]
            top1 = _spread([member.scores["top1"] for member in done], 2)
            pflop = statistics.fmean(cost.points[-1].pflop for cost in spent)
            seconds = _spread([cost.seconds for cost in spent], 0)
            table.append([*dict(setting).values(), top1, f"{pflop:,.4g}", seconds])
    return table


def effects(results: Sequence[Result]) -> Table:
    """Each value against its key's first, over the pairs of trials that differ in nothing else."""
    table = [["key", "change", "pairs", "top-1 difference", "least", "most", "val loss difference"]]
    for key in dict(_without(results[0].values, "seed")):
        if key in UNPAIRED:
            continue
        first, *others = dict.fromkeys(result.values[key] for result in results)
        done = {(r.values[key], _without(r.values, key)): r.scores for r in results if r.scores}
        for other in others:
            pairs = [
                (done[first, rest], scores)
                for (value, rest), scores in done.items()
                if value == other and (first, rest) in done
            ]
            if not pairs and all(result.scores for result in results):
                continue  # This key only changes together with another.
            top1, loss = (
                [new[name] - old[name] for old, new in pairs if name in old and name in new]
                for name in ("top1", "loss")
            )
            ends = [f"{end(top1):+.2f}" if top1 else "" for end in (min, max)]
            cells = [str(len(pairs)), _spread(top1, 2, "+"), *ends, _spread(loss, 4, "+")]
            table.append([key, f"{first} → {other}", *cells])
    return table
