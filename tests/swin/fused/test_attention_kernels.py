"""The attention kernels alone, and their custom operator, against fp64."""

import pytest
import torch

from swinmesh import UserError
from swinmesh.swin import geometry
from swinmesh.swin.attention import window_attention
from swinmesh.swin.fused import attention_op
from tests.swin.fused import interpreter
from tests.swin.fused.interpreter import DEVICE, INTERPRETED, outside, runs_kernels
from tests.swin.peers import images
from tests.swin.test_model import assert_same, masks, nano, outcome

pytest.importorskip("triton")

from swinmesh.swin.fused.kernels import attention, options

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# The interpreter computes bf16 wrongly.
DTYPES = [dtype for dtype in TOLERANCE if not (INTERPRETED and dtype == torch.bfloat16)]


@outside
@pytest.mark.slow
def test_under_the_interpreter():
    assert interpreter.passed_when_interpreted(__file__) == 11


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("window", "depth", "kind"),
    [
        ((7, 7), 32, "plain"),
        ((7, 7), 32, "shifted"),
        ((12, 12), 32, "shifted"),
        ((2, 3), 6, "shifted"),
    ],
)
def test_the_attention_operator_matches_sdpa(dtype, window, depth, kind, monkeypatch):
    # Runs of three windows, the last cut short.
    monkeypatch.setattr(options, "card", lambda device: options.Card(1, 90))
    monkeypatch.setattr(attention, "PROGRAMS", 3)
    torch.manual_seed(0)
    grid, area = (window[0], 2 * window[1]), window[0] * window[1]
    windows = getattr(geometry.build((grid,), (window,), DEVICE, "triton").stages[0], kind)
    qkv = torch.randn(2, 2 * area, 2 * 3 * depth, device=DEVICE).to(dtype).requires_grad_()
    table = torch.randn(int(windows.offsets.max()) + 1, 2, device=DEVICE, requires_grad=True)

    q, k, v = qkv.double().view(2, 2, area, 2, 3, depth).permute(4, 0, 1, 3, 2, 5)
    bias = table.double()[windows.offsets].t().view(2, area, area)
    bias = bias if windows.mask is None else bias + windows.mask[:, None]
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias).transpose(2, 3)
    found = window_attention(qkv, table, windows, True)

    upstream = torch.randn_like(found)
    results = [
        (out, *torch.autograd.grad(out, (qkv, table), upstream.to(out.dtype)))
        for out in (found, wanted.reshape(found.shape))
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= TOLERANCE[dtype] * theirs.abs().max()


@runs_kernels
def test_the_attention_operator_is_a_sound_custom_operator():
    qkv = torch.randn(2, 8, 3 * 4, device=DEVICE, requires_grad=True)
    bias = torch.randn(1, 4, 4, device=DEVICE, requires_grad=True)
    regions = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.int8, device=DEVICE)
    verdicts = torch.library.opcheck(attention_op.triton_attention, (qkv, bias, regions))
    assert set(verdicts.values()) == {"SUCCESS"}


@runs_kernels
@pytest.mark.parametrize(("recompute", "traced"), [("full", False), ("cheap", True)])
def test_the_attention_operator_trains_a_plain_model(recompute, traced):
    changes = {"size": (6, 14), "dtype": torch.float32, "depths": (2,), "heads": (2,)}
    changes["kernels"] = "plain"
    plain, model = nano(**changes), nano(attention="triton", recompute=recompute, **changes)
    for module in (model.embed, *model.blocks()) if traced else ():
        module.compile(backend="aot_eager", dynamic=False, fullgraph=True)
    batch, keep = images((6, 14), 3).to(DEVICE), masks(plain, 3)
    assert_same(*(outcome(m.to(DEVICE), batch, keep) for m in (model, plain)), 1e-4)


@outside
def test_a_cpu_is_refused():
    with pytest.raises(UserError, match=r"needs a CUDA device.*model\.attention=auto"):
        nano(dtype=torch.float32, attention="triton")(images(16))


def test_what_the_tiles_cannot_hold_is_named():
    device = torch.device("cuda")
    assert attention_op.lacks(device, torch.bfloat16, 144, 32) is None
    assert "float64" in attention_op.lacks(device, torch.float64, 49, 32)
    assert "not 576 and 32" in attention_op.lacks(device, torch.float16, 576, 32)
    assert "not 49 and 128" in attention_op.lacks(device, torch.float16, 49, 128)
