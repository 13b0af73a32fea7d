"""Building the kernels that a model launches, for cards that are not here."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from swinmesh.swin import drop_path, geometry, v1, v2
from swinmesh.swin.fused import candidates, operator
from swinmesh.swin.fused.choice import shape_of
from swinmesh.swin.fused.interface import Form
from swinmesh.swin.fused.kernels import work

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class Built(NamedTuple):
    name: str
    multiplies: bool
    tensor_cores: bool
    shared: int
    registers: int
    spilled: int


def launches(kind, width, dtype, *, window=7, depth=32, stream=None, only=None, version=1):
    """Each (kernel, args, kwargs) of every candidate, in training and inference. None is run."""
    found, cuda = [], torch.device("cuda")
    side = 2 * window
    grids, tables = ((side, side), (window, window)), ((window, window),) * 2
    where = geometry.build(grids, tables, torch.device("cpu"), pretrained=tables).stages[0]
    parts, own_table = (v1, tables[:1]) if version == 1 else (v2, ())
    branch = {
        "attention": lambda: parts.Attention(width, width // depth, *own_table),
        "mlp": lambda: parts.Mlp(width),
        "merge": lambda: parts.PatchMerging(width),
    }[kind]()
    x = torch.zeros(1, side * side, width, dtype=stream or dtype, requires_grad=True)

    def record(self, *args, grid, warmup, **kwargs):
        found.append((self, args, kwargs))

    with (
        patch.object(JITFunction, "run", record),
        torch.autocast("cpu", dtype, enabled=dtype != torch.float32),
    ):
        for backend in candidates.on_triton(shape_of(kind, branch, where, dtype), cuda):
            for trains in (True, False) if only in (None, backend.name) else ():
                for windows in (where.plain, where.shifted) if kind == "attention" else (None,):
                    form = Form(backend, "cheap")
                    with torch.set_grad_enabled(trains):
                        if kind == "merge":
                            out = operator.merge(branch, x, where.merge, form)
                        else:
                            out = operator.residual(branch, x, drop_path.Kept(), form, windows)
                    if trains:
                        out.backward(torch.zeros_like(out))
    return found


def build(launched, capability):
    """Each distinct kernel among `launched`, specialised as Triton's launcher would."""
    target = GPUTarget("cuda", capability, 32)
    backend, seen = make_backend(target), set()
    for kernel, args, kwargs in launched:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, special, options = bind(*args, **kwargs)
        if (key := (kernel, str(special), str(options))) in seen:
            continue
        seen.add(key)
        options, *source = kernel._pack_args(backend, kwargs, bound, special, options)
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        yield Built(
            f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            work.flops(kernel, bound) > 0,
            "mma" in compiled.asm["ptx"],
            compiled.metadata.shared,
            registers,
            stack,
        )
