"""From overrides in Hydra's sweep syntax to trials, each with a checked config and a folder."""

import hashlib
import itertools
import json
import math
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from swinmesh import terminal
from swinmesh.configs import compose
from swinmesh.configs.overrides import Override, is_text, split
from swinmesh.configs.schema import Config
from swinmesh.errors import UserError

FOLDER_KEYS = "run.dir", "hydra.run.dir"
MOST_TRIALS = 10_000
# File systems allow 255 bytes.
LONGEST_NAME = 200

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(rf"{_QUOTED}|\\.|.", re.DOTALL)
_TEXT_VALUE = re.compile(rf"(?:^|,)((?:{_QUOTED})(?=,|$)|(?:\$\{{[^}}]*\}}|[^,])*)")


class Trial(NamedTuple):
    values: dict[str, str]
    """Each swept key's value, as it was typed."""
    config: Config
    arguments: list[str]
    """What follows `swinmesh train`."""

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)


def describe(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "base"


def folder_name(values: Mapping[str, str]) -> str:
    """One path component that depends on the values alone, so that a wider sweep reuses it."""
    pairs = [
        [urllib.parse.quote(os.fsencode(w), safe="") for w in p] for p in sorted(values.items())
    ]
    name = ",".join(map("=".join, pairs)) or "base"
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 13]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name


def choices(override: Override, groups: Mapping[str, list[str]]) -> list[str | None]:
    """The values that one override stands for, each spelled as `train` takes it."""
    _, key, value = override
    if not value or key in FOLDER_KEYS:
        return [value]
    if is_text(key) and not value.startswith("choice("):
        return [value] if os.path.exists(os.path.expanduser(value)) else _TEXT_VALUE.findall(value)
    try:
        parsed = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
    except HydraException:
        raise UserError(
            f"The values in {override} cannot be read. Write a,b or range(0,3) to sweep and [a,b] "
            "for a list, and put text with special characters in quotes."
        ) from None
    if not parsed.is_sweep_override():
        return [value]
    if parsed.is_interval_sweep():
        raise UserError(
            f"{override} has no end of values. List them, or use range(start,stop,step)."
        )
    if isinstance(pattern := parsed.value(), Glob):
        found = pattern.filter(groups.get(key, []))
    elif len(found := _at_commas(value)) == 1:
        found = list(itertools.islice(parsed.sweep_string_iterator(), MOST_TRIALS + 1))
    if not found:
        raise UserError(f"{override} gives no value. `--help` lists the groups and their options.")
    return [*found]


def _at_commas(value: str) -> list[str]:
    """Hydra's own split would respell the values: true as True, and 1e-3 as 0.001."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(value):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _label(value: str | None) -> str:
    return value[1:-1] if value and re.fullmatch(_QUOTED, value) else value or ""


def expand(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None
) -> list[Trial]:
    """Every combination, with the last swept key changing fastest."""
    given, groups = [split(text) for text in overrides], compose.groups(config_dir)
    axes = [[o._replace(value=value) for value in choices(o, groups)] for o in given]
    swept = [axis[0].key for axis in axes if len(axis) > 1]
    for key in swept:
        if sum(override.key == key for override in given) > 1:
            raise UserError(f"{key} is given twice. Put all its values in one list: {key}=a,b.")
        if key.partition(".")[0] in ("sweep", "run"):
            raise UserError(f"{key} belongs to the whole sweep, and takes one value.")
    if (count := math.prod(map(len, axes))) > MOST_TRIALS:
        raise UserError(f"{', '.join(swept)} give over {MOST_TRIALS:,} trials. Sweep fewer values.")

    def load(
        chosen: Sequence[Override], values: Mapping[str, str], command: str = "sweep"
    ) -> Config:
        words = [str(override) for override in chosen]
        try:
            return compose.load(
                words, command=command, config_dir=config_dir, config_name=config_name
            )
        except UserError as error:
            raise refusal(values, error) from None

    def values_of(chosen: Sequence[Override]) -> dict[str, str]:
        return {key: _label(value) for _, key, value in chosen if key in swept}

    # The default folder stays the same for more values.
    first = [axis[0] for axis in axes]
    root = Path(load(first, values_of(first), "-".join(["sweep", *swept])[:LONGEST_NAME]).run.dir)
    options = {"--config-dir": config_dir, "--config-name": config_name}
    flags = [f"{option}={value}" for option, value in options.items() if value]
    trials = []
    with terminal.progress() as bar:
        for combination in bar.track(itertools.product(*axes), count, description="Checking"):
            values = values_of(combination)
            chosen = [override for override in combination if override.key not in FOLDER_KEYS]
            chosen.append(Override("", "run.dir", str(root / folder_name(values))))
            words = [str(override) for override in chosen if not override.key.startswith("sweep.")]
            trials.append(Trial(values, load(chosen, values), [*flags, *words]))
    _refuse_duplicates(trials)
    return trials


def refusal(values: Mapping[str, str], error: UserError) -> UserError:
    where = f"In the trial {describe(values)}: " if values else ""
    return UserError(f"{where}{error} No trial was started.")


def _refuse_duplicates(trials: Sequence[Trial]) -> None:
    """A trial that is counted twice would shrink the spread."""
    seen: dict[str, Trial] = {}
    for trial in trials:
        content = json.dumps(trial.config.plain() | {"run": None}, sort_keys=True)
        for mark in (content, trial.folder.name):
            if (earlier := seen.setdefault(mark, trial)) is not trial:
                raise UserError(
                    f"The trials {describe(earlier.values)} and {describe(trial.values)} have the "
                    "same config. Leave out the value that repeats or has no effect."
                )
