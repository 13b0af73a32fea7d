"""The trials' scores: means over seeds, and each key's effect from paired trials."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from swinmesh.tools.sweep.costs import Cost

Status = Literal["finished", "failed", "interrupted", "stopped", "waiting"]
Table = list[list[str]]
"""A row of headings, and then the rows."""

# The keys of result.json that are reported, with their headings and decimals.
SCORES = {
    "top1": ("top-1 %", 2),
    "top5": ("top-5 %", 2),
    "loss": ("val loss", 4),
    "ema_top1": ("EMA top-1 %", 2),
}


class Result(NamedTuple):
    values: dict[str, str]
    folder: Path
    status: Status
    scores: dict[str, float]
    """Empty unless the trial has finished."""
    error: str = ""


def read_scores(folder: Path) -> dict[str, float]:
    """Empty unless the run has finished."""
    try:
        found = json.loads((folder / "result.json").read_text(encoding="utf-8"))
        scores = {key: float(found[key]) for key in SCORES if found.get(key) is not None}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    return scores if "top1" in scores else {}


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
    return [key for key in SCORES if key != "ema_top1" or any(key in r.scores for r in results)]


def summary(results: Sequence[Result]) -> Table:
    """One row per setting, over its seeds that have finished."""
    keys, groups = reported(results), by_setting(results)
    table = [[*dict(next(iter(groups))), "seeds", *(SCORES[key][0] for key in keys)]]
    for setting, members in groups.items():
        done = [member.scores for member in members if member.status == "finished"]
        count = str(len(done)) if len(done) == len(members) else f"{len(done)} of {len(members)}"
        cells = [_spread([s[key] for s in done if key in s], SCORES[key][1]) for key in keys]
        table.append([*dict(setting).values(), count, *cells])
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
