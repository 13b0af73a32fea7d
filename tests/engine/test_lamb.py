import copy
from unittest.mock import patch

import numpy as np
import pytest
import timm.optim
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from swinmesh.engine import Lamb
from swinmesh.parallel import sbp
from tests.jobs import on_ranks

STEPS = 8


def problem():
    """Weights, and each step's gradients. One tensor starts at 0, and one has gradients of 0."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=(5, 4)), random.normal(size=7), np.zeros(3), np.ones((2, 2))]
    scales = (1, 1e-3, 10, 0)
    return weights, [
        [scale * random.normal(size=w.shape) for w, scale in zip(weights, scales, strict=True)]
        for _ in range(STEPS)
    ]


def by_formula(
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    bias_correction=True,
    decoupled_decay=True,
    trust_ratio="oneflow",
):
    weights, gradients = problem()
    for index, w in enumerate(weights):
        m = v = 0
        for t, grads in enumerate(gradients, 1):
            g = grads[index] + (0 if decoupled_decay else weight_decay * w)
            m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
            c1, c2 = (1 - beta**t if bias_correction else 1 for beta in betas)
            u = (m / c1) / (np.sqrt(v / c2) + eps)
            step = u + (weight_decay * w if decoupled_decay else 0)
            norms = np.linalg.norm(w), np.linalg.norm(u if trust_ratio == "oneflow" else step)
            w -= lr * (norms[0] / norms[1] if all(norms) else 1) * step
    return [torch.from_numpy(w) for w in weights]


def trained(make, place=lambda tensor: tensor):
    weights, gradients = problem()
    params = [torch.nn.Parameter(place(torch.from_numpy(w))) for w in weights]
    optimizer = make(params)
    for grads in gradients:
        for param, grad in zip(params, grads, strict=True):
            param.grad = place(torch.tensor(grad))
        optimizer.step()
    return [param.detach() for param in params]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)


def test_the_defaults_are_oneflows():
    assert_same(trained(Lamb), by_formula())


@pytest.mark.parametrize("trust_ratio", ["oneflow", "paper"])
@pytest.mark.parametrize("decoupled_decay", [True, False])
@pytest.mark.parametrize("bias_correction", [True, False])
def test_it_follows_the_formula(trust_ratio, decoupled_decay, bias_correction):
    options = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.05} | {
        "trust_ratio": trust_ratio,
        "decoupled_decay": decoupled_decay,
        "bias_correction": bias_correction,
    }
    assert_same(trained(lambda params: Lamb(params, **options)), by_formula(**options))


def two_groups(params):
    return [{"params": params[::3]}, {"params": params[1:3], "weight_decay": 0.0, "lr": 0.01}]


@pytest.mark.parametrize(("mode", "always_adapt"), [("timm", False), ("paper", True)])
def test_it_is_timms_in_timms_mode(mode, always_adapt):
    options = {"lr": 0.05, "eps": 1e-6, "weight_decay": 0.05}
    theirs = trained(
        lambda params: timm.optim.Lamb(
            two_groups(params), **options, max_grad_norm=None, always_adapt=always_adapt
        )
    )
    assert_same(trained(lambda p: Lamb(two_groups(p), **options, trust_ratio=mode)), theirs)
    oneflows = trained(lambda params: Lamb(two_groups(params), **options))
    assert (oneflows[0] - theirs[0]).abs().max() > 1e-5


def test_it_leaves_gradients_and_weights_without_one_alone():
    used, unused = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))
    optimizer = Lamb([used, unused], weight_decay=0.1, decoupled_decay=False)
    assert optimizer.step() is None

    def closure():
        (2 * used).sum().backward()
        return "the loss"

    assert optimizer.step(closure) == "the loss"
    assert used.grad.tolist() == [2, 2, 2]
    assert (used < 1).all()
    assert unused.tolist() == [1, 1, 1]


def test_it_goes_on_from_its_state_dict():
    def reloaded_after_each_step(params):
        def reload(*_):
            state = copy.deepcopy(optimizer.state_dict())
            optimizer.state.clear()
            optimizer.load_state_dict(state)

        optimizer = Lamb(params, lr=0.05)
        optimizer.register_step_post_hook(reload)
        return optimizer

    assert_same(trained(reloaded_after_each_step), by_formula(lr=0.05))


@pytest.mark.parametrize(
    "wrong",
    [{"lr": -1}, {"eps": -1}, {"weight_decay": -1}, {"betas": (1, 0)}, {"trust_ratio": "lars"}],
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Lamb([torch.zeros(1)], **wrong)


def _sharded():
    mesh = init_device_mesh("cpu", (2,))

    def place(tensor):
        return sbp.place(tensor, mesh, "B" if tensor.shape == (7,) else "S(0)")

    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        weights = trained(lambda p: Lamb(two_groups(p), lr=0.05, weight_decay=0.05), place)
    return [weight.full_tensor() for weight in weights], collective.call_count


@pytest.mark.slow
def test_sharded_it_takes_norms_of_whole_tensors_in_one_collective():
    whole = trained(lambda params: Lamb(two_groups(params), lr=0.05, weight_decay=0.05))
    for weights, collectives in on_ranks(2, _sharded):
        assert_same(weights, whole)
        assert collectives == STEPS
