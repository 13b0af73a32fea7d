"""A sweep's output: tables on the terminal, `results.csv`, and `report.md` with its plots."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from swinmesh import terminal, text
from swinmesh.engine.run_dir import write_file
from swinmesh.tools.sweep import costs, plots
from swinmesh.tools.sweep.grid import describe
from swinmesh.tools.sweep.results import Result, Table, cost_table, effects, reported, summary

log = logging.getLogger(__name__)

SUMMARY = "Scores on the validation split: mean ± standard deviation over the seeds."
EFFECTS = (
    "Effects: mean ± standard deviation over the pairs of trials that differ in that key alone."
)
COSTS = "Cost of training: the stock model's operations, and the steps' time as it was measured."


def as_csv(results: Sequence[Result], root: Path) -> str:
    """Folders are named from `root`."""
    keys, name = reported(results), partial(os.path.relpath, start=root)
    rows = (
        [*r.values.values(), *map(r.scores.get, keys), r.status, name(r.folder), r.error]
        for r in results
    )
    return text.table([*results[0].values, *keys, "status", "folder", "error"], rows, "\n")


def _markdown(table: Table) -> str:
    def row(cells: list[str]) -> str:
        plain = [re.sub(r"[\\`*\[\]<>|$~&]|\b_|_\b", r"\\\g<0>", cell) for cell in cells]
        return "| " + " | ".join(plain) + " |"

    return "\n".join([row(table[0]), "|---" * len(table[0]) + "|", *map(row, table[1:])])


def _unfinished(results: Sequence[Result]) -> Table:
    rows = [[describe(r.values), r.status, r.error] for r in results if r.status != "finished"]
    return [["trial", "status", "error"], *rows]


def _costs(results: Sequence[Result], always: bool) -> dict[Path, costs.Cost]:
    """Of the finished trials. A sweep leaves them out if all trials spend their compute alike."""
    every = {result.folder: costs.of_run(result.folder) for result in results if result.scores}
    known = {folder: cost for folder, cost in every.items() if cost.points}
    differ = len({cost.points[-1].pflop for cost in known.values()}) > 1
    return known if always or differ or any(c.has_curriculum for c in known.values()) else {}


def _tables(results: Sequence[Result], spent: Mapping[Path, costs.Cost]) -> dict[str, Table]:
    every = {
        SUMMARY: summary(results),
        EFFECTS: effects(results),
        COSTS: cost_table(results, spent),
        "Trials that have not finished, and are left out of the figures above.": _unfinished(
            results
        ),
    }
    return {
        caption: [list(map(text.one_line, row)) for row in table]
        for caption, table in every.items()
        if len(table) > 1
    }


def write(root: Path, results: Sequence[Result], command: str, *, is_sweep: bool = True) -> None:
    write_file(root / "results.csv", as_csv(results, root))
    blocks, spent = (
        ["# Sweep" if is_sweep else "# Runs", f"    {command}"],
        _costs(results, not is_sweep),
    )
    for caption, table in _tables(results, spent).items():
        blocks += [caption, _markdown(table)]
    blocks += [f"![{what}]({name})" for name, what in plots.draw(root, results, spent).items()]
    write_file(root / "report.md", "\n\n".join(blocks) + "\n")


def show(results: Sequence[Result], *, is_sweep: bool = True) -> None:
    # A log file has no width, and rich would assume 80 columns.
    console = terminal.console if terminal.interactive() else Console(width=10_000)
    for caption, (headings, *rows) in _tables(results, _costs(results, not is_sweep)).items():
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in headings:
            table.add_column(Text(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        log.info(f"\n{caption}")
        console.print(table)
