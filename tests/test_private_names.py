"""Each private name of torch, Triton or Hydra that swinmesh uses, and why it has no public form.

A release may change these without notice, and a test here then says which one. To use another,
first look for a public name in the oldest torch that we support. One that adds host time or GPU
launches to every step will not do. Failing that, add its test and the reason.
"""

import inspect

import hydra
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from swinmesh.swin.fused.products import Convolution, OneDnn
from tests import jobs, nullgpu, private_names

GUARDED = {}
aten = torch.ops.aten


def guards(*names, why):
    """Lists names as `private_names.used` spells them."""
    GUARDED.update(dict.fromkeys(names, why))
    return lambda test: test


def test_the_private_names_in_the_source_are_the_guarded_ones():
    sources = [file.read_text() for file in (jobs.ROOT / "swinmesh").rglob("*.py")]
    used = private_names.used(sources)
    assert sorted(used - GUARDED.keys()) == [], "use a public name, or add a test of this one here"
    assert sorted(GUARDED.keys() - used) == [], "no longer used: remove its test"


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch; torch._C._new(1)", {"torch._C._new"}),
        ("from torch._dynamo import new as n; n()", {"torch._dynamo.new"}),
        ("import torch._inductor as i; i.new.flag = 1", {"torch._inductor.new.flag"}),
        ("f()._version; getattr(x, '_base')", {"._version", "._base"}),
        ("self._buffers", {"._buffers"}),
        ("self._modules = []; self._modules; layer._parameters", {"._parameters"}),
        ("from swinmesh import a; a._own; x._replace(); self._mine = 1; other._mine", set()),
    ],
)
def test_the_scan_tells_their_private_names_from_ours(source, found):
    assert private_names.used([source]) == found


@guards(
    "hydra._internal.core_plugins.file_config_source.FileConfigSource",
    "hydra._internal.sources_registry.SourcesRegistry.instance",
    why="Hydra has no public way to change how it reads a config file.",
)
def test_hydra_reads_files_through_the_class_that_its_registry_names(tmp_path, monkeypatch):
    class Noting(FileConfigSource):
        def load_config(self, config_path):
            read.append(config_path)
            return super().load_config(config_path)

    Plugins.instance()
    read = []
    monkeypatch.setitem(SourcesRegistry.instance().types, "file", Noting)
    (tmp_path / "mine.yaml").write_text("a: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert hydra.compose("mine").a == 1
    assert "mine" in read


FOREACH = {
    "add": ("list",),
    "add_": ("list",),
    "addcmul_": ("list", "list"),
    "copy_": ("list",),
    "div": ("list",),
    "div_": ("list",),
    "lerp_": ("list", 0.25),
    "mul_": (0.5,),
    "norm": (),
    "sqrt": (),
}


@guards(
    *(f"torch._foreach_{name}" for name in FOREACH),
    why="A loop over the tensors launches a kernel for each. `get_total_norm` gives no norm of "
    "each tensor, and torch's own Adam does not give LAMB its update.",
)
@pytest.mark.parametrize("name", FOREACH)
def test_a_foreach_operator_is_the_operator_on_each_tensor(name):
    tensors, others = ([torch.rand(3) + 1, torch.rand(2, 2) + 1] for _ in range(2))

    def arguments(operand):
        return [operand if argument == "list" else argument for argument in FOREACH[name]]

    pairs = zip(tensors, others, strict=True)
    wanted = [getattr(tensor.clone(), name)(*arguments(other)) for tensor, other in pairs]
    result = getattr(torch, f"_foreach_{name}")(tensors, *arguments(others))
    torch.testing.assert_close(tensors if name.endswith("_") else list(result), wanted)


@guards(
    "._modules",
    "._parameters",
    why="Each pass reads them for every layer. `children()` takes 5 times as long, and "
    "`parameters(recurse=False)` 10 times.",
)
def test_a_module_keeps_its_children_and_parameters_by_name():
    layer = nn.Linear(2, 2, bias=False)
    assert dict(nn.Sequential(layer)._modules) == {"0": layer}
    assert list(layer._parameters) == ["weight", "bias"]
    assert layer._parameters["weight"] is layer.weight
    assert layer._parameters["bias"] is None


MODULE_HOOKS = {
    "forward_hooks": "forward_hook",
    "forward_pre_hooks": "forward_pre_hook",
    "backward_hooks": "full_backward_hook",
    "backward_pre_hooks": "full_backward_pre_hook",
}


@guards(*(f"._{table}" for table in MODULE_HOOKS), why="torch registers hooks, but lists none.")
@guards(
    *(f"torch.nn.modules.module._global_{table}" for table in MODULE_HOOKS),
    why="torch registers global hooks, but lists none.",
)
@pytest.mark.parametrize(("table", "kind"), MODULE_HOOKS.items())
def test_a_modules_hooks_are_in_its_tables(table, kind):
    layer, everywhere = nn.ReLU(), nn.modules.module
    for register, hooks in [
        (getattr(layer, f"register_{kind}"), getattr(layer, f"_{table}")),
        (getattr(everywhere, f"register_module_{kind}"), getattr(everywhere, f"_global_{table}")),
    ]:
        with register(print):
            assert len(hooks) == 1
        assert not hooks


@guards(
    "._backward_hooks",
    "._post_accumulate_grad_hooks",
    why="torch registers a tensor's hooks, but lists none.",
)
def test_a_weights_hooks_are_in_its_tables():
    weight = nn.Parameter(torch.ones(1))
    assert not weight._backward_hooks
    assert not weight._post_accumulate_grad_hooks
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(print)
    assert len(weight._backward_hooks) == len(weight._post_accumulate_grad_hooks) == 1


@guards(
    "._optimizer_step_pre_hooks",
    "._optimizer_step_post_hooks",
    why="torch registers an optimizer's hooks, but lists none.",
)
def test_an_optimizers_hooks_are_in_its_tables():
    optimizer = torch.optim.AdamW(nn.Linear(1, 1).parameters())
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    assert not any(tables)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    assert all(tables)


def test_fused_adam_skips_a_step_when_found_inf_is_set():
    """`GradScaler` sets this attribute, and no page documents it."""
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.AdamW([weight], fused=True), torch.ones(1)
    for flag, steps in [(1.0, 0), (0.0, 1)]:
        optimizer.found_inf = torch.tensor(flag)
        optimizer.step()
        assert (optimizer.state[weight]["step"], weight.item() != 1) == (steps, bool(steps))


@pytest.fixture
def graphs():
    """A compiler back end, and the list of the graphs that it has been given."""
    seen = []
    yield (lambda graph, inputs: seen.append(graph) or graph), seen
    torch.compiler.reset()


@guards(
    "._compiled_call_impl",
    "._call_impl",
    why="Nothing public says whether `compile()` was called. `set_stance` would add host time for "
    "every fused block, and holds for the whole process.",
)
def test_a_compiled_module_is_marked_and_can_still_be_called_eagerly(graphs):
    class Double(nn.Module):
        def forward(self, x):
            return 2 * x

    (backend, seen), module = graphs, Double()
    assert module._compiled_call_impl is None
    module.compile(backend=backend)
    assert module._compiled_call_impl is not None
    with module.register_forward_hook(lambda _, __, out: out + 1):
        assert module._call_impl(torch.ones(1)) == 3
    assert not seen
    assert module(torch.ones(1)) == 2
    assert len(seen) == 1


@guards(
    "torch._dynamo.maybe_mark_dynamic",
    "torch._dynamo.decorators.mark_unbacked",
    "torch._dynamo.utils.counters",
    "torch._check",
    why="`torch.compiler.config.dynamic_sources` and `unbacked_sources` hold for the whole "
    "process, and in torch 2.11 mark every axis. Nothing public bounds a size or counts graphs.",
)
@pytest.mark.parametrize("mark", ["dynamic", "unbacked"])
def test_a_marked_size_takes_one_graph(graphs, mark):
    def function(x):
        torch._check(x.shape[0] >= 2)
        # Without the check, an unbacked size could not decide this.
        return 2 * x if x.shape[0] > 1 else x

    backend, seen = graphs
    compiled = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for size in (2, 5):
        x = torch.ones(size)
        if mark == "dynamic":
            torch._dynamo.maybe_mark_dynamic(x, 0)
        else:
            torch._dynamo.decorators.mark_unbacked(x, 0, hint_override=3)
        assert compiled(x).sum() == 2 * size
    assert len(seen) == torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 1


@guards("torch._dynamo.config", why="`torch.compiler.config` has no `optimize_ddp`.")
def test_the_compilers_have_the_options_that_we_set():
    assert torch._dynamo.config.optimize_ddp is not None
    options = {"assert_indirect_indexing", "layout_optimization", "triton.mix_order_reduction"}
    assert options <= set(torch._inductor.list_options())


@guards(
    "torch._C._are_functorch_transforms_active",
    why="`torch.func.debug_unwrap` tells of one tensor, and a transform may wrap any weight.",
)
def test_transforms_and_forward_mode_can_be_detected():
    def active():
        is_dual = forward_ad.unpack_dual(no_tangent).primal is not no_tangent
        return torch._C._are_functorch_transforms_active(), is_dual

    forward_ad, no_tangent, inside = torch.autograd.forward_ad, torch.ones(1), []
    torch.func.vmap(lambda x: inside.append(active()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        inside.append(active())
    assert [*inside, active()] == [(True, False), (False, True), (False, False)]


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator.overloadpacket)
        return operator(*args, **(kwargs or {}))


@guards(
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._C._len_torch_dispatch_stack",
    why="It is what torch's own manual uses. A `TorchFunctionMode` sees neither backward nor the "
    "collectives that C++ starts.",
)
def test_a_dispatch_mode_sees_operators_and_can_be_detected():
    x = torch.ones(1)
    with Seen() as seen:
        x.neg()
        assert torch._C._len_torch_dispatch_stack() == 1
    assert torch._C._len_torch_dispatch_stack() == 0
    assert seen.operators == [aten.neg]


@guards(
    "torch.autograd._profiler_enabled", why="`torch.profiler` cannot say whether one is running."
)
def test_a_profiler_can_be_detected():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch.autograd._profiler_enabled()
    assert not torch.autograd._profiler_enabled()


@guards(
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map_only",
    why="`torch.fx.node.map_aggregate` knows neither deques nor the containers that libraries "
    "register, and makes lists and dicts immutable.",
)
def test_trees_are_lists_tuples_and_dicts():
    assert tree_leaves(([1, (2,)], {"a": 3})) == [1, 2, 3]
    assert tree_map_only(int, str, ([1, (2.0,)], {"a": 3})) == (["1", (2.0,)], {"a": "3"})


@guards("._version", why="Comparing values instead would copy each tensor and wait for the device.")
def test_a_tensors_version_counts_the_writes_to_it_and_to_its_views():
    tensor = torch.zeros(2)
    tensor.sum()
    assert tensor._version == 0
    tensor[:1].add_(1)
    assert tensor._version == 1


@guards(
    "torch._softmax_backward_data",
    why="Public operators make three passes over the scores, and in half precision round after "
    "each.",
)
def test_softmaxs_backward_takes_the_gradient_and_the_output():
    x, grad = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    (y := x.softmax(-1)).backward(grad)
    torch.testing.assert_close(torch._softmax_backward_data(grad, y, -1, y.dtype), x.grad)


@guards(
    "torch._subclasses.fake_tensor.FakeTensorMode",
    why="Meta tensors lose their device, which autocast, FSDP and the fused form go by.",
)
def test_fake_tensors_have_sizes_and_storages_but_no_memory():
    real = torch.ones(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        huge = torch.empty(2**40) * real
        assert not hasattr(huge, "__tensor_flatten__")
        assert huge.untyped_storage().nbytes() == 2**42
        assert huge[1:].untyped_storage() in {huge.untyped_storage()}


def test_a_fake_process_group_needs_no_other_rank():
    """torch lists it among its back ends, but no page says that it needs no store."""
    dist.init_process_group("fake", rank=0, world_size=8)
    try:
        dist.all_reduce(torch.ones(1))
        assert dist.get_world_size() == 8
    finally:
        dist.destroy_process_group()


def test_tritons_launcher_has_the_parts_that_we_use():
    """Triton's have no underscore, but no page documents them. `test_null_gpu.py` runs them."""
    triton = pytest.importorskip("triton")
    from triton.compiler import CompiledKernel

    assert {"grid", "warmup"} <= inspect.signature(triton.JITFunction.run).parameters.keys()
    assert triton.knobs.runtime.launch_enter_hook.calls == []
    for name in ("run", "function", "packed_metadata"):
        assert f"self.{name}" in inspect.getsource(CompiledKernel)


@guards("._pack_args", why="`warmup` needs a card, and compiles at once in the calling process.")
def test_a_triton_function_turns_a_launch_into_what_it_compiles():
    """`test_null_gpu.py` checks that a real launch then finds the build in Triton's cache."""
    triton = pytest.importorskip("triton")

    parameters = inspect.signature(triton.JITFunction._pack_args).parameters
    assert list(parameters)[1:] == ["backend", "kwargs", "bound_args", "specialization", "options"]
    returned = "return options, signature, constexprs, attrs"
    assert returned in inspect.getsource(triton.JITFunction._pack_args)


def _cuda_names():
    from triton.runtime import driver

    from benchmarks.nullgpu import Counters

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        stream_is_current = driver.active.get_current_stream(0) == side.cuda_stream
    before = Counters.read()
    torch.cuda._sleep(1000)
    work = Counters.read() - before
    return stream_is_current, (work.launches, work.syncs), _a_pool_is_left_and_released()


def _a_pool_is_left_and_released():
    def in_pool():
        return [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == pool]

    pool = torch.cuda.graph_pool_handle()
    torch._C._cuda_beginAllocateToPool(0, pool)
    torch.empty(2**20, device="cuda")
    held = in_pool()
    torch._C._cuda_endAllocateToPool(0, pool)
    torch._C._cuda_releasePool(0, pool)
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError):
        torch._C._cuda_endAllocateToPool(0, pool)
    return bool(held) and not in_pool()


@pytest.mark.slow
@guards(
    "torch._C._cuda_endAllocateToPool",
    "torch._C._cuda_releasePool",
    "torch.cuda._sleep",
    why="`use_mem_pool` leaves only a pool that it has entered, and no public operator keeps a "
    "GPU busy for a given time.",
)
@nullgpu.required
def test_the_raw_stream_the_spin_kernel_and_pools():
    assert nullgpu.run(_cuda_names) == (True, (1, 0), True)


@guards(
    "torch.ops.mkldnn._convolution_pointwise.default",
    "torch.ops.mkldnn._is_mkldnn_bf16_supported",
    "torch.ops.mkldnn._linear_pointwise.default",
    why="No public operator multiplies dense fp32 matrices with oneDNN.",
)
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies_dense_matrices():
    x, weight = torch.ones(3, 4), torch.ones(5, 4)
    for routine in (OneDnn(), Convolution()):
        assert routine.linear(x, routine.pack(weight)).tolist() == [[4] * 5] * 3
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)
