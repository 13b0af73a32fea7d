"""The report's plots, with one colour per setting and one line per seed."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from swinmesh.text import one_line
from swinmesh.tools.sweep.costs import Cost, records
from swinmesh.tools.sweep.grid import describe
from swinmesh.tools.sweep.results import Result, by_setting

LONGEST_LABEL = 80
MOST_POINTS, MOST_MARKERS = 100, 20
DASHES = ("-", "--", ":", "-.")


def _curve(result: Result, key: str) -> tuple[list[float], list[float]]:
    found = [record for record in records(result.folder) if record.get(key) is not None]
    steps, values = [record["step"] for record in found], [record[key] for record in found]
    if len(steps) > MOST_POINTS:
        # Single batches are too noisy to tell the trials apart.
        runs = np.array_split(np.stack([steps, values], 1), MOST_POINTS)
        return [run[:, 0].mean() for run in runs], [run[:, 1].mean() for run in runs]
    return steps, values


def _shorten(label: str) -> str:
    label, half = one_line(label), LONGEST_LABEL // 2
    return label if len(label) <= LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def _wrapped(label: str) -> str:
    return textwrap.fill(one_line(label), LONGEST_LABEL, max_lines=3)


def _curves(axes: Axes, groups: Sequence[Sequence[Result]], key: str, title: str) -> None:
    for index, members in enumerate(groups):
        for member in members:
            steps, values = _curve(member, key)
            marker = "o" if len(steps) <= MOST_MARKERS else ""
            axes.plot(steps, values, marker=marker, markersize=4, linewidth=1, **_style(index))
    axes.set(xlabel="step", ylabel=title)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": DASHES[index // 10 % len(DASHES)]}


def _finals(axes: Axes, groups: Sequence[Sequence[Result]]) -> None:
    """A grey line joins the trials of one seed, which are the ones to compare."""
    seeds: dict[str | None, list[tuple[int, float]]] = {}
    for index, members in enumerate(groups):
        for member in members:
            if member.scores:
                point = index + 1, member.scores["top1"]
                seeds.setdefault(member.values.get("seed"), []).append(point)
                axes.plot(*point, "o", color=_style(index)["color"])
    for points in seeds.values():
        axes.plot(*zip(*points, strict=True), color="0.75", linewidth=1, zorder=1)
    axes.set(xlabel="setting", ylabel="final top-1 %", xlim=(0.5, len(groups) + 0.5))
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]


def _against_compute(results: Sequence[Result], costs: Mapping[Path, Cost]) -> Figure:
    """A hollow point was scored at a curriculum's smaller size, and a large one is the last."""
    figure = Figure((7, 5), dpi=100, layout="constrained")
    axes, handles = figure.subplots(), []
    for index, (setting, members) in enumerate(by_setting(results).items()):
        style = _style(index)
        for points in (costs[m.folder].points for m in members if m.folder in costs):
            x, y, is_full = zip(*points, strict=True)
            axes.plot(x, y, linewidth=1, **style)
            if len(points) <= MOST_MARKERS:
                faces = [style["color"] if full else "white" for full in is_full]
                axes.scatter(x, y, 16, faces, edgecolors=style["color"], zorder=3)
            axes.scatter(x[-1], y[-1], 60, style["color"], zorder=3)
        handles.append(Line2D([], [], label=_wrapped(describe(dict(setting))), **style))
    axes.set(xlabel="training compute, PFLOP", ylabel="top-1 %", xlim=(0, None))
    figure.legend(handles=handles, loc="outside lower center", frameon=False, fontsize=8)
    return figure


def draw(root: Path, results: Sequence[Result], costs: Mapping[Path, Cost]) -> dict[str, str]:
    """Write the plots into `root`, and return each file's name and what it shows."""
    settings = by_setting(results)
    groups = list(settings.values())
    has_history = any(len(_curve(result, "top1")[0]) > 1 for result in results)
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        panels = 3 if has_history else 2
        size = (5 * panels, 4 + 0.11 * len(groups))
        figure = Figure(size, dpi=100, layout="constrained")
        loss, *history, finals = figure.subplots(1, panels)
        _curves(loss, groups, "loss", "training loss")
        for axes in history:
            _curves(axes, groups, "top1", "top-1 %")
        _finals(finals, groups)
        handles = [
            Line2D(
                [], [], label=f"{index + 1}: {_shorten(describe(dict(setting)))}", **_style(index)
            )
            for index, setting in enumerate(settings)
        ]
        figure.legend(
            handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=8
        )
        figure.savefig(root / "curves.png")
        drawn = {"curves.png": "Training loss and top-1 of each trial"}
        if costs:
            _against_compute(results, costs).savefig(root / "compute.png")
            drawn["compute.png"] = "Top-1 against compute; hollow points are at a smaller size"
    return drawn
