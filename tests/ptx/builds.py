"""Specialising and compiling a kernel as Triton's launcher would, for a card that is not here."""

from typing import NamedTuple

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature


class Build(NamedTuple):
    text: str
    metadata: dict


class Specialised:
    """A JITFunction with the arguments of one launch. Its tensors are never read or written."""

    def __init__(self, kernel, args, kwargs, capability):
        self.name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        self.target = GPUTarget("cuda", capability, 32)
        self.backend = make_backend(self.target)
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        self.arguments, kinds, options = bind(*args, **kwargs)
        self.key = kernel, capability, str(kinds), str(options)
        """Launches with equal keys share a build."""
        self.parameters = [
            parameter
            for (name, value), (kind, _) in zip(self.arguments.items(), kinds, strict=True)
            for parameter in _parameters(name, kind, value)
        ]
        """The (name, Triton's type, value) of each argument that is not compiled in."""
        self.options, *source = kernel._pack_args(
            self.backend, dict(kwargs), self.arguments, kinds, options
        )
        self.source = ASTSource(kernel, *source)

    def compile(self, last):
        """Run the stages up to `last`, "ttgir" or "ptx". Triton's disk cache is not used."""
        backend, options, context, stages = self.backend, self.options, ir.context(), {}
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, self.source.language)
        functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        code = self.source.make_ir(self.target, options, functions, modules, context)
        metadata = {"target": self.target, **vars(options)}
        for stage in list(stages)[: list(stages).index(last) + 1]:
            code = stages[stage](code, metadata)
        return Build(code if isinstance(code, str) else code.str_nodebug(), metadata)


def _parameters(name, kind, value):
    if isinstance(kind, tuple):
        for index, member in enumerate(zip(kind, value, strict=True)):
            yield from _parameters(f"{name}[{index}]", *member)
    elif kind != "constexpr":
        yield name, kind, value
