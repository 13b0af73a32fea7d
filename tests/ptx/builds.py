"""Compiling a kernel part of the way, which is quicker than a whole build."""

from typing import NamedTuple

from triton._C.libtriton import ir
from triton.compiler import make_backend


class Build(NamedTuple):
    text: str
    metadata: dict


def name_of(specialised):
    function = specialised.source.fn.fn
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def compile_to(last, specialised):
    """Run the stages up to `last`, "ttgir" or "ptx". Triton's disk cache is not used."""
    source, target, options = specialised
    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    code = source.make_ir(target, options, functions, modules, context)
    metadata = {"target": target, **vars(options)}
    for stage in list(stages)[: list(stages).index(last) + 1]:
        code = stages[stage](code, metadata)
    return Build(code if isinstance(code, str) else code.str_nodebug(), metadata)


def parameters(name, kind, value):
    """The (name, Triton's type, value) of an argument, or of its members, unless compiled in."""
    if isinstance(kind, tuple):
        for index, member in enumerate(zip(kind, value, strict=True)):
            yield from parameters(f"{name}[{index}]", *member)
    elif kind != "constexpr":
        yield name, kind, value
