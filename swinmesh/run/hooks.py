"""The hooks of a run: ours, and the user's."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from swinmesh.configs.compose import instance
from swinmesh.configs.schema import Config
from swinmesh.engine.evaluation import Feed
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.hooks.checkpoints import Checkpoints
from swinmesh.engine.hooks.damage import DamagedImages
from swinmesh.engine.hooks.ema import Ema
from swinmesh.engine.hooks.history import History
from swinmesh.engine.hooks.profiling import Profile
from swinmesh.engine.hooks.progress import Console, StepRecords
from swinmesh.engine.hooks.validation import Validation
from swinmesh.runtime.errors import UserError
from swinmesh.swin.settings import Resolution


def built_in(
    config: Config,
    whole: Feed = (),
    sample: Feed = (),
    basis: dict[str, Any] | None = None,
    info: dict[str, Any] | None = None,
    *,
    damaged: DamagedImages | None = None,
    check_skipped: Callable[[list[str]], None] = lambda skipped: None,
    resize: Callable[[Resolution | None], None] = lambda reduced: None,
    chooses: bool = True,
    about: dict[str, Any] | None = None,
) -> dict[str, Hook | None]:
    """The built-in hooks, under their names in checkpoints; None for one that is off.

    They do nothing until a trainer runs them. Without `info`, no checkpoint is saved.
    """
    folder, ema = Path(config.run.dir), Ema(config.ema.decay) if config.ema.enabled else None
    validation = Validation(whole, sample, ema, basis or {}, check_skipped, resize, chooses, about)
    return {
        "history": History(folder, config.data),
        "console": Console(),
        "ema": ema,
        "profile": Profile(folder / "profile") if config.train.profile else None,
        "damaged images": damaged,
        "steps": StepRecords(),
        "validation": validation,
        "checkpoints": Checkpoints(folder, info, lambda: validation.best_step) if info else None,
    }


def of_user(config: Config, passed: Mapping[str, Hook] | None = None) -> dict[str, Hook]:
    hooks = {name: instance(hook, f"hooks.{name}") for name, hook in config.hooks.items() if hook}
    for name, hook in (passed or {}).items():
        if hooks.setdefault(name, hook) is not hook:
            raise UserError(f"The hook {name} is both in hooks= and in the config. Rename one.")
    for name, hook in hooks.items():
        if name in built_in(config):
            raise UserError(f"hooks.{name} has the name of a built-in hook. Choose another.")
        if not isinstance(hook, Hook):
            raise UserError(
                f"hooks.{name} must be an instance of a subclass of swinmesh.engine.Hook."
            )
    return hooks


def active(ours: Mapping[str, Hook | None], theirs: Mapping[str, Hook]) -> dict[str, Hook]:
    """Ours come first, so that a user's hook finds the history open and the EMA updated."""
    return {name: hook for name, hook in {**ours, **theirs}.items() if hook is not None}
