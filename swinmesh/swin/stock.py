"""Telling the modules that we ship from ones that a user has replaced, changed or hooked.

Only a stock module's function is known without calling it. Any other must be called.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

Class = TypeVar("Class", bound=type[nn.Module])

_PARTS: dict[type[nn.Module], dict[str, type[nn.Module]]] = {}
_FORWARDS: set[Callable[..., Any]] = set()


def register(**parts: type[nn.Module]) -> Callable[[Class], Class]:
    """Declare a class as stock, for as long as its submodules are stock ones of these kinds."""

    def declare(kind: Class) -> Class:
        _PARTS[kind] = parts
        _FORWARDS.add(kind.forward)
        return kind

    return declare


for _kind in (nn.Linear, nn.LayerNorm, nn.GELU, nn.Conv2d):
    register()(_kind)


def has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward in _FORWARDS and "forward" not in vars(module)


def unedited(module: nn.Module) -> bool:
    """Whether `module` and its submodules compute what they were shipped to compute."""
    parts = _PARTS.get(type(module))
    if parts is None or not has_stock_forward(module):
        return False
    for weight in module._parameters.values():
        # Other libraries' tensor classes, such as quantised ones, bring arithmetic of their own.
        if weight is not None and not type(weight).__module__.startswith("torch."):
            return False
    if isinstance(module, nn.GELU):
        return module.approximate == "none"
    if isinstance(module, nn.LayerNorm):
        return module.bias is not None and len(module.normalized_shape) == 1
    children = module._modules
    for name, kind in parts.items():
        child = children.get(name)
        if not isinstance(child, kind) or not unedited(child):
            return False
    return True


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Where the hooks are kept that see what goes into or out of `module`, in either direction."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        module_hooks._global_forward_hooks,
        module_hooks._global_forward_pre_hooks,
        module_hooks._global_backward_hooks,
        module_hooks._global_backward_pre_hooks,
    )


def hooked(module: nn.Module) -> bool:
    return any(hook_tables(module))


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether `module` itself has forward hooks, which may change what it computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def hooked_inside(module: nn.Module) -> bool:
    """Whether a hook watches `module` or one of its direct submodules."""
    return hooked(module) or any(c is not None and hooked(c) for c in module._modules.values())


def replayable(*modules: nn.Module) -> bool:
    """Whether backward may call these again: no hook would fire twice, and nothing is drawn."""
    # A compiler replays its own graph, random draws included, and calls no module again.
    return torch.compiler.is_compiling() or all(unedited(m) and not hooked(m) for m in modules)


def weighted(branch: nn.Module) -> list[Any]:
    """An unedited branch's norm, and then its linear layers in the order of their calls."""
    parts = _PARTS[type(branch)].items()
    return [branch._modules[name] for name, kind in parts if kind in (nn.LayerNorm, nn.Linear)]


def has_post_norm(branch: nn.Module) -> bool:
    """Whether an unedited branch is V2's."""
    return "post_norm" in _PARTS[type(branch)]


def linears(branch: nn.Module) -> list[Any]:
    return weighted(branch)[1:]
