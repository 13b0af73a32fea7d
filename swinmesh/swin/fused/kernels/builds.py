"""Compiling a kernel ahead of its launch, in any process and for any card."""

from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature


class Specialised(NamedTuple):
    """A kernel with what its arguments fix at compile time. Launches that agree share a build."""

    source: ASTSource
    target: GPUTarget
    options: dict[str, Any]

    def compile(self) -> CompiledKernel:
        return triton.compile(self.source, self.target, self.options)


def specialise(
    kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], capability: int
) -> Specialised:
    """What Triton's launcher would compile for this launch. The tensors are never touched."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    return Specialised(ASTSource(kernel, *source), target, vars(options))
