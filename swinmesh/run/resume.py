"""Deciding whether a run directory holds this run, and from where it goes on."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from swinmesh.checkpoint.reader import Checkpoint, upgrade
from swinmesh.checkpoint.run_dir import newest_whole, set_aside
from swinmesh.configs import compose, yaml_files
from swinmesh.configs.schema import Config, in_recipe, role
from swinmesh.data.dataset import Dataset
from swinmesh.engine.tasks.base import Task, has_own_scores, problem_of, reader_of
from swinmesh.run import identity, initial, own_code, tasks
from swinmesh.run.inputs import Inputs
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.settings import Role, flatten
from swinmesh.runtime.text import shell
from swinmesh.swin import edits
from swinmesh.swin.weights.sources import open_weights

log = logging.getLogger(__name__)

_FINGERPRINTS = "dataset", "spot_check", "task"
_NEVER_ACCEPTED = "classes", "held_out", "bands"
_UNRECORDED = "<from Python: unknown>"
"""What a stored config may hold for an object's argument that was not recorded."""
_ONLY_IN_STEPS = (
    *("seed", "model.", "augment.", "mixup.", "optim.", "schedule.", "data.sampler", "ema.decay"),
    *("train.batch_size", "train.clip_grad", "train.label_smoothing", "curriculum."),
    *("task.class_weights", "task.teacher", "task.alpha", "task.temperature", "task.mode"),
    *("task.class_order", "task.pos_weight", "task.loss", "task.huber_delta"),
    *("task.mask_ratio", "task.mask_size", "task.norm_window"),
)


def describe(
    inputs: Inputs, task: Task, code: own_code.Record, used: dict[str, str]
) -> dict[str, Any]:
    """What a checkpoint records about its run. `used` is its arithmetic."""
    config, dataset = inputs.config, inputs.dataset
    root = config.data.root or ("." if config.data.names_splits else None)
    data = config.data
    held_out = {
        "seed": config.seed if data.holdout_seed is None else data.holdout_seed,
        "share": data.holdout,
        "when": data.holdout_when,
        "copies": data.copies,
        "digest": dataset.held_out,
    }
    return {
        "config": config.plain(),
        "classes": list(dataset.classes),
        "counts": dataset.statistics["counts"],
        "statistics": {key: own for key, own in dataset.statistics.items() if key != "counts"},
        "problem": problem_of(task),
        "reader": reader_of(task),
        "options": task._options,
        "metrics": [list(metric) for metric in task.score_fields],
        "dataset": dataset.fingerprint,
        "spot_check": dataset.spot_check,
        "task": task.fingerprint,
        "root": root and os.path.abspath(os.path.expanduser(root)),
        "held_out": held_out if dataset.held_out else None,
        "arithmetic": used,
        "code": code,
        **inputs.record,
    }


def scoring_basis(
    config: Config, dataset: Dataset, task: Task, code: own_code.Record
) -> dict[str, Any]:
    """What a validation score depends on, beside the weights."""
    keys = {
        key: value for key, value in recipe(config).items() if key.startswith(("data.", "ema."))
    }
    keys |= {f"task.{key}": value for key, value in task._options.items()}
    limit = config.train.eval_batches and config.train.eval_batches * config.train.batch_size
    keys |= own_code.of_scores(code, has_metrics=has_own_scores(task))
    best = tasks.best_metric(config, task)
    return keys | {
        "dataset": dataset.fingerprint,
        "spot_check": dataset.spot_check,
        "limit": limit,
        "best_metric": best.name,
        "minimizes": best.minimize,
    }


def recipe(config: Config) -> dict[str, Any]:
    keys = {key: value for key, value in flatten(config.plain()) if in_recipe(key)}
    if config.train.best_metric == "top1":
        keys["train.best_metric"] = None  # Stored runs spell out that default.
    if not config.train.reverses_direction:
        keys["train.best_mode"] = None  # It only repeats what the metric's name says.
    if config.train.patience:
        # Then the evaluations decide where the run ends.
        keys |= {f"train.{k}": getattr(config.train, k) for k in ("eval_every", "eval_batches")}
    keys["data.read_as"] = "bands" if config.data.is_bands else "rgb"
    return keys | {"data.image_size": list(config.data.size)}


def changes(before: Config, now: Config) -> dict[str, str]:
    """Each key of the recipe that differs, with a clause that says how."""
    old, new = recipe(before), recipe(now)
    return {
        key: f"{key} was {json.dumps(old.get(key))}, and is now {json.dumps(new.get(key))}"
        for key in sorted(old | new)
        if old.get(key) not in (new.get(key), _UNRECORDED)
        and (in_recipe(key) or key in old.keys() & new.keys())
    }


def stored_config(folder: Path) -> Config | None:
    file = folder / "config.yaml"
    if not file.exists():
        return None
    try:
        return compose.recipe_of(upgrade(yaml_files.load(file)))
    except (AttributeError, ValueError, TypeError, yaml.YAMLError):
        raise UserError(
            f"{file} is not the config of a run, and would be overwritten. Choose another run.dir."
        ) from None


def find_start(
    config: Config, dataset: Dataset, task: Task, code: own_code.Record, device: torch.device
) -> Path | None:
    """The checkpoint to resume from, or None for a new run. A refusal changes nothing."""
    folder = Path(config.run.dir)
    start, damaged = newest_whole(folder)
    checkpoint = Checkpoint(start) if start else None
    before = compose.recipe_of(checkpoint.info["config"]) if checkpoint else stored_config(folder)
    if before is None:
        if (folder / "metrics.jsonl").exists():
            raise UserError(f"{folder} holds metrics of an unknown run. Choose another run.dir.")
        return None

    differences = changes(before, config)
    if checkpoint:
        inputs = identity.other_inputs(checkpoint.info, dataset, task.fingerprint)
        if checkpoint.info["classes"] != list(dataset.classes):
            odd = first_few(sorted(set(checkpoint.info["classes"]) ^ set(dataset.classes)))
            differences["classes"] = f"the dataset's classes differ ({odd or 'in their order'})"
            inputs.pop("dataset", None)  # That goes without saying.
        differences |= inputs
        if config.data.is_bands and before.data.band_numbers != config.data.band_numbers:
            differences["bands"] = "its weights and its mean are for other bands"
        if _has_other_initial_weights(checkpoint, before, config):
            weights = config.model.weights
            differences["initial_weights"] = f"{weights} has changed since the run began"
        differences |= own_code.differences(checkpoint.info.get("code", {}), code)
        if dataset.held_out not in (None, (checkpoint.info.get("held_out") or {}).get("digest")):
            differences["held_out"] = (
                "other images would be held out, so it would be scored on some that it has trained "
                "on, unless you give it unseen ones in val/"
            )
    check_accepted(config, differences, has_weights=checkpoint is not None)
    if checkpoint and (differences or damaged or not (folder / "result.json").exists()):
        identity.check_arithmetic(config, identity.recorded_arithmetic(checkpoint.info), device)

    set_aside(damaged)
    for change in differences.values():
        log.warning(f"Going on with a change: {change}.")
    if checkpoint is None:
        log.info(f"The run in {folder} ended before its first checkpoint, and starts again.")
    return start


def _has_other_initial_weights(checkpoint: Checkpoint, before: Config, config: Config) -> bool:
    """A resume does not need them, so weights that are gone or out of reach stop none."""
    first, source = checkpoint.info.get("initial_weights"), config.model.weights
    if not (first and source and source == before.model.weights):
        return False
    try:
        return edits.digest(open_weights(source).tensors) != first
    except UserError:
        return False


def note_changes(checkpoint: Checkpoint, config: Config, info: dict[str, Any]) -> bool:
    """Whether `run.accept` has let a change through now. `info` gets all of the run's changes."""
    before, stored = checkpoint.info, compose.recipe_of(checkpoint.info["config"])
    was = {key: recipe(stored).get(key) for key in changes(stored, config)}
    was |= {key: before[key] for key in _FINGERPRINTS if before.get(key) not in (None, info[key])}
    if code := own_code.changed(before.get("code", {}), info["code"]):
        was["code"] = identity.digest(code)
    latest = [{"step": checkpoint.step, "was": was}] if was else []
    if every := [*before.get("changes", []), *latest]:
        info["changes"] = every
    return bool(was)


def check_no_step_is_needed(checkpoint: Checkpoint, config: Config, info: dict[str, Any]) -> None:
    """For a run that has no step left. Its record must not claim what no step has used."""
    changed = changes(compose.recipe_of(checkpoint.info["config"]), config)
    idle = [key for key in changed if key.startswith(_ONLY_IN_STEPS)]
    if "ema.enabled" in changed and config.ema.enabled:
        idle.append("ema.enabled")
    if checkpoint.info.get("task") not in (None, info["task"]):
        idle.append("the teacher")
    if idle:
        raise UserError(
            f"The run in {config.run.dir} has no step left that would use the change to "
            f"{first_few(idle)}. Lengthen the run as well, or choose another run.dir."
        )


def module_origin(module: nn.Module, start: Path | None) -> str:
    """The digest of the weights that a run of a caller's module began with.

    A module that is built without a seed differs in each launch, and must still resume.
    """
    own = edits.digest(dict(module.named_parameters()))
    if start is None:
        return own
    checkpoint = Checkpoint(start)
    first = checkpoint.info.get("module")
    if own not in (first, edits.digest(initial.trained_weights(checkpoint, module))):
        folder = start.parent.parent
        other = f"model= has other weights than the run in {folder} began with, or has now."
        if (folder / "result.json").exists():
            raise UserError(
                f"{other} That run has finished. For a new one, choose another run.dir."
            )
        log.warning(f"{other} The run resumes from its own. For a new one, choose another run.dir.")
    return first or own


def check_accepted(config: Config, differences: dict[str, str], *, has_weights: bool) -> None:
    """Refuse to go on in `run.dir` under differences that `run.accept` does not cover."""
    fixed = {key for key in differences if key in _NEVER_ACCEPTED or role(key) is Role.FIXED}
    if not fixed and differences.keys() <= set(config.run.accept):
        return
    folder, ways = config.run.dir, ["For a new run, choose another run.dir"]
    if has_weights and ("held_out" not in differences or "classes" in differences):
        ways[0] += f", with model.weights={shell(folder)} to start from these weights"
    if not fixed:
        ways.append(
            "To go on with this run under the change, such as for more epochs, add "
            + shell(f"run.accept=[{','.join(differences)}]")
        )
    raise UserError(
        f"run.dir={folder} holds another run: {'; '.join(differences.values())}. {'. '.join(ways)}."
    )
