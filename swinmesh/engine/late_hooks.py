"""Telling forward hooks that change what the model computes from those that only look.

Only hooks that are registered after sharding matter here: `eval` cannot register them again.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swinmesh.swin import edits


class _Watched:
    """Calls a hook, and notes whether it has replaced or overwritten a value."""

    def __init__(self, hook: Callable[..., Any], *, is_pre_hook: bool, alters: bool) -> None:
        self._hook, self._is_pre_hook = hook, is_pre_hook
        self._in_training: bool | None = None
        self.alters = alters
        """Since the layer last changed its mode. After an evaluation, a hook that acts only in
        training does not count."""

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, *given: Any) -> Any:
        passed_on = tree_leaves(given if self._is_pre_hook else given[-1])
        tensors = [t for t in tree_leaves(given) if isinstance(t, Tensor) and not t.is_inference()]
        versions = [tensor._version for tensor in tensors]
        result = self._hook(layer, *given)
        returned = passed_on if result is None else tree_leaves(result)
        replaced = list(map(id, returned)) != list(map(id, passed_on))
        overwritten = versions != [tensor._version for tensor in tensors]
        earlier = self.alters and layer.training == self._in_training
        self.alters, self._in_training = replaced or overwritten or earlier, layer.training
        return result


class LateHooks:
    def __init__(self, model: nn.Module) -> None:
        names = {layer: name for name, layer in edits.layers(model).items()}
        self._tables = [
            (name, table, table is layer._forward_pre_hooks)
            for layer, name in names.items()
            for table in (layer._forward_pre_hooks, layer._forward_hooks)
        ]
        self._early = {key for _, table, _ in self._tables for key in table}

    def watch(self, known_to_alter: Collection[str] = ()) -> None:
        """Begin to watch new hooks. A checkpoint knows at which layers they have altered."""
        for name, table, is_pre_hook in self._tables:
            for key in table.keys() - self._early if table else ():
                if not isinstance(table[key], _Watched):
                    alters = name in known_to_alter
                    table[key] = _Watched(table[key], is_pre_hook=is_pre_hook, alters=alters)

    def altered(self) -> list[str]:
        """The layers whose input or output a watched hook changes."""
        return [
            name
            for name, table, _ in self._tables
            if any(isinstance(hook, _Watched) and hook.alters for hook in table.values())
        ]
