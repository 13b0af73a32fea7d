"""Keeps the module paths and names of earlier releases importing."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any

MODULES = {
    "configs.align": "configs.command_keys",
    "configs.bench": "configs.command_keys",
    "configs.inference": "configs.command_keys",
    "configs.sweep": "configs.command_keys",
    "data.audit": "data.loading.audit",
    "data.builtin": "data.formats.builtin",
    "data.cifar": "data.formats.cifar",
    "data.dali": "data.loading.dali",
    "data.dali.graph": "data.loading.dali.graph",
    "data.dali.operations": "data.loading.dali.operations",
    "data.dali.pipeline": "data.loading.dali.pipeline",
    "data.dali.reader": "data.loading.dali.reader",
    "data.dali.runner": "data.loading.dali.runner",
    "data.device": "data.augment.on_device",
    "data.feed": "data.batches",
    "data.files": "data.storage.entries",
    "data.images": "data.loading.decode",
    "data.index": "data.storage.index",
    "data.jpeg": "data.loading.jpeg",
    "data.layouts": "data.formats",
    "data.layouts.detect": "data.formats.detect",
    "data.layouts.folders": "data.formats.folders",
    "data.layouts.imagenet": "data.formats.imagenet",
    "data.layouts.lists": "data.formats.lists",
    "data.layouts.names": "data.formats.names",
    "data.layouts.tables": "data.formats.tables",
    "data.layouts.webdataset": "data.formats.webdataset",
    "data.loaders": "data.loading.loaders",
    "data.messages": "data.loading.messages",
    "data.mixup": "data.augment.mixup",
    "data.order": "data.loading.sampler",
    "data.pil_reader": "data.loading.pil_reader",
    "data.plan": "data.augment.draws",
    "data.randaugment": "data.augment.randaugment",
    "data.reader": "data.loading.readers",
    "data.source": "data.storage.source",
    "data.store": "data.storage.disk_cache",
    "data.workers": "data.loading.workers",
    "engine.checkpoints": "engine.hooks.checkpoints",
    "engine.ema": "engine.hooks.ema",
    "engine.history": "engine.hooks.history",
    "engine.hook": "engine.hooks.base",
    "engine.profiling": "engine.hooks.profiling",
    "engine.progress": "engine.hooks.progress",
    "engine.validation": "engine.hooks.validation",
    "swin.classes": "swin.weights.class_names",
    "swin.export": "swin.weights.export",
    "swin.files": "swin.weights.state_dicts",
    "swin.hub": "swin.weights.hub",
    "swin.kernels": "swin.fused.kernels.attention",
    "swin.layouts": "swin.weights.key_names",
    "swin.limits": "swin.weights.limits",
    "swin.measure": "swin.weights.shapes",
    "swin.notes": "swin.weights.metadata",
    "swin.onnx": "swin.weights.onnx",
    "swin.sources": "swin.weights.sources",
    "tools.commands": "tools.cli.commands",
    "tools.eval_data": "tools.eval.data",
    "tools.eval_reports": "tools.eval.reports",
    "tools.help": "tools.cli.help",
    "tools.kernel_survey": "tools.wiring.kernel_survey",
    "tools.launch": "tools.cli.launch",
    "tools.logs": "tools.cli.logs",
    "tools.parts": "tools.wiring.build",
    "tools.restore": "tools.wiring.pretrained",
    "tools.resume": "tools.wiring.resume",
}
"""Each old path, and the module that it stands for."""

NAMES = {
    "data.formats.detect": {
        "find_splits": "data.formats.splits:find_splits",
        "starting_point": "data.formats.splits:starting_point",
    },
    "data.loading.dali.reader": {
        "FLOOR": "data.loading.dali.operations:FLOOR",
        "LUMA": "data.loading.dali.operations:LUMA",
    },
    "data.loading.readers": {"Task": "data.loading.readers:Request"},
    "errors": {"some": "errors:first_few"},
    "engine.evaluation": {"verdicts": "engine.metrics:verdicts"},
    "engine.precision": {"Guard": "engine.precision:LossScaler"},
    "swin.fused": {
        "LARGEST_AREA": "swin.fused.attention_op:LARGEST_AREA",
        "LARGEST_DEPTH": "swin.fused.attention_op:LARGEST_DEPTH",
        "fused_attention": "swin.fused.attention_op:triton_attention",
        "lacks": "swin.fused.attention_op:lacks",
    },
    "swin.weights.key_names": {
        "LAYOUTS": "swin.weights.key_names:KEY_NAMES",
        "Layout": "swin.weights.key_names:KeyNames",
        "detect_layout": "swin.weights.key_names:detect_naming",
        "from_layout": "swin.weights.key_names:from_naming",
        "to_layout": "swin.weights.key_names:to_naming",
    },
    "swin.weights.metadata": {"Notes": "swin.weights.metadata:Metadata"},
    "tools.bench.host": {"IMAGES": "tools.bench.loop:IMAGES"},
    "tools.wiring.build": {
        "initial_model": "tools.wiring.initial:initial_model",
        "user_hooks": "tools.wiring.hooks:of_user",
    },
}
"""For a module of today, the names that it once had, and where they are now."""

CONTENTS = {
    "swin.weights": "swin.weights.load",
    "tools.cli": "tools.cli.dispatch",
    "tools.eval": "tools.eval.command",
}
"""Modules that have become packages, and where their contents are now."""


class _Alias:
    """Loads an old path as the very module that it stands for."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.target)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        spec: Any = find_spec(self.target)
        return spec.loader.get_code(self.target)


class _WithOldNames(SourceFileLoader):
    """Loads a module as usual, and gives it a `__getattr__` for the names that it once had."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        path, own = self.name.removeprefix("swinmesh."), vars(module).get("__getattr__")
        vars(module)["__getattr__"] = partial(_old_name, path, own)


def _old_name(path: str, own: Callable[[str], Any] | None, name: str) -> Any:
    """`own` is the module's own `__getattr__`, such as a package's lazy exports."""
    if own is not None:
        with suppress(AttributeError):
            return own(name)
    if name in NAMES.get(path, ()):
        return resolve_name(f"swinmesh.{NAMES[path][name]}")
    # `from package import submodule` asks here first, and must be left to the import system.
    is_public = name.isidentifier() and not name.startswith("_")
    if path in CONTENTS and is_public and not find_spec(f"swinmesh.{path}.{name}"):
        with suppress(AttributeError):
            return resolve_name(f"swinmesh.{CONTENTS[path]}:{name}")
    raise AttributeError(f"module 'swinmesh.{path}' has no attribute {name!r}")


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inside = fullname.partition(".")
        if package != "swinmesh":
            return None
        if inside in MODULES:
            alias: Any = _Alias(f"swinmesh.{MODULES[inside]}")
            return ModuleSpec(fullname, alias)
        if inside in NAMES | CONTENTS and (spec := PathFinder.find_spec(fullname, path)):
            spec.loader = _WithOldNames(fullname, str(spec.origin))
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
