"""A sweep's output: tables on the terminal, `results.csv`, and `report.md` with its plots."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from swinmesh import terminal, text
from swinmesh.engine.run_dir import write_file
from swinmesh.tools.sweep import plots
from swinmesh.tools.sweep.grid import describe
from swinmesh.tools.sweep.results import Result, Table, effects, reported, summary

log = logging.getLogger(__name__)

SUMMARY = "Scores on the validation split: mean ± standard deviation over the seeds."
EFFECTS = (
    "Effects: mean ± standard deviation over the pairs of trials that differ in that key alone."
)


def as_csv(results: Sequence[Result]) -> str:
    keys = reported(results)
    rows = (
        [*r.values.values(), *map(r.scores.get, keys), r.status, r.folder.name, r.error]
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


def _tables(results: Sequence[Result]) -> dict[str, Table]:
    every = {
        SUMMARY: summary(results),
        EFFECTS: effects(results),
        "Trials that have not finished, and are left out of the figures above.": _unfinished(
            results
        ),
    }
    return {
        caption: [list(map(text.one_line, row)) for row in table]
        for caption, table in every.items()
        if len(table) > 1
    }


def write(root: Path, results: Sequence[Result], command: str) -> None:
    write_file(root / "results.csv", as_csv(results))
    blocks = ["# Sweep", f"    {command}"]
    for caption, table in _tables(results).items():
        blocks += [caption, _markdown(table)]
    blocks += [f"![{title}]({name})" for name, title in plots.draw(root, results).items()]
    write_file(root / "report.md", "\n\n".join(blocks) + "\n")


def show(results: Sequence[Result]) -> None:
    # A log file has no width, and rich would assume 80 columns.
    console = terminal.console if terminal.interactive() else Console(width=10_000)
    for caption, (headings, *rows) in _tables(results).items():
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in headings:
            table.add_column(Text(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        log.info(f"\n{caption}")
        console.print(table)
