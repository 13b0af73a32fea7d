"""Compiling the plain form module by module, and calling modules that may be compiled."""

from typing import Any

import torch
import torch.compiler.config
from torch import Tensor, nn


def compile_module(module: nn.Module) -> None:
    config: Any = torch.compiler.config
    # All blocks share one `forward`, so their graphs count against one recompile limit.
    config.recompile_limit = max(config.recompile_limit, 64)
    options: dict[str, Any] = {
        # Every index is our own, so the kernels need not check its range.
        "assert_indirect_indexing": False,
        # It would hold a channels-last copy of the images, for the sake of one convolution.
        "layout_optimization": False,
        # It has a threshold on the rows, so drop path's counts would recompile in mid-run.
        "triton.mix_order_reduction": False,
    }
    module.compile(dynamic=False, options=options)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def runs_compiled(module: nn.Module) -> bool:
    """Whether a call would enter a compiled graph of the module's own."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and is_compiled(module)


def call(module: nn.Module, x: Tensor, *arguments: Any, eager: bool = False) -> Tensor:
    """Call `module` with its hooks; with `eager`, as if it were not compiled."""
    if not is_compiled(module) or torch.compiler.is_compiling():
        return module(x, *arguments)
    if eager or not runs_compiled(module):
        return module._call_impl(x, *arguments)
    if not torch.is_grad_enabled():
        # One inference graph serves every batch size from 2 up.
        x = x.detach()
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return module(x, *arguments)
