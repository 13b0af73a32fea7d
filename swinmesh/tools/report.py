"""`swinmesh report`: a sweep's tables and plots, for any runs."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swinmesh.checkpoint_format import Checkpoint, saved
from swinmesh.configs.schema import Config
from swinmesh.engine import run_dir
from swinmesh.errors import UserError
from swinmesh.text import shell
from swinmesh.tools.sweep import report
from swinmesh.tools.sweep.results import Result, read_scores
from swinmesh.tools.wiring import resume

log = logging.getLogger(__name__)

LONGEST_VALUE = 40

Keys = dict[str, str]


def run(config: Config, names: Sequence[str]) -> None:
    if not names:
        raise UserError("Name the runs or sweeps to compare: swinmesh report RUN_DIR...")
    found = {
        folder.resolve(): folder for name in names for folder in _runs(Path(name).expanduser())
    }
    root, folders = Path(config.run.dir), [*found.values()]
    if not config.given & {"run.dir", "hydra.run.dir"}:
        root = root.with_name(f"report-{_digest(list(map(str, sorted(found))))}")
    if (root / "config.yaml").exists() or any(root.glob("*/config.yaml")):
        raise UserError(f"run.dir={root} holds runs, and maybe their report. Choose another.")
    results = []
    for folder, values in zip(folders, _differences(folders), strict=True):
        scores = read_scores(folder)
        results.append(Result(values, folder, "finished" if scores else "stopped", scores))
    report.write(run_dir.make(root), results, shell("swinmesh", "report", *names), "Runs")
    report.show(results)
    log.info(f"\nThe results are in {root}: results.csv and report.md.")


def _runs(folder: Path) -> list[Path]:
    files = [*folder.glob("config.yaml")] or sorted(folder.glob("*/config.yaml"))
    if not files:
        raise UserError(f"{folder} is no run directory, and holds none: there is no config.yaml.")
    return [file.parent for file in files]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]


def _spell(value: Any) -> str:
    if value and isinstance(value, list) and len(json.dumps(value)) > LONGEST_VALUE:
        return f"{len(value)} entries ({_digest(value)})"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _keys(folder: Path) -> Keys:
    """All that a score depends on: the recipe, the data and the arithmetic."""
    config = resume.stored_config(folder)
    assert config is not None
    keys = {key: _spell(value) for key, value in resume.recipe(config).items()}
    if checkpoints := saved(folder):
        info = Checkpoint(checkpoints[-1]).info
        keys |= {"hardware_decoder": "off"} | info.get("arithmetic", {})
        # Generated images follow the seed.
        if config.data.kind != "synthetic":
            keys["dataset"] = _digest([info["dataset"], info.get("spot_check")])
        keys |= {key: info[key][:6] for key in ("task", "module") if info.get(key)}
    return keys


def _differences(folders: Sequence[Path]) -> list[Keys]:
    """Each run's values of the keys that differ, less those that follow from a group's choice."""
    every = [_keys(folder) for folder in folders]
    columns: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for keys in every for key in keys):
        values = [keys.get(key, "") for keys in every]
        section = key.partition(".")[0]
        group = columns.get(f"{section}.name") or columns.get(f"{section}._target_")
        follows = group and len(set(zip(group, values, strict=True))) == len(set(group))
        if len(set(values)) > 1 and not follows:
            columns[key] = values
    rows = [{key: values[i] for key, values in columns.items()} for i in range(len(every))]
    for index, row in enumerate(rows):
        if (first := rows.index(row)) < index:
            raise UserError(
                f"{folders[first]} and {folders[index]} hold the same run, which would count "
                "twice. Leave one out."
            )
    return rows
