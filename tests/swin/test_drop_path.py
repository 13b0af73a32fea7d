import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from swinmesh.swin import drop_path
from tests.swin.peers import images
from tests.swin.test_model import assert_same, nano, outcome


def multiplied_by_hooks(keep):
    """A model without drop path, whose branch outputs are multiplied as the paper says."""
    model = nano(drop_path=0, recompute="none")
    branches = [branch for block in model.blocks() for branch in (block.attn, block.mlp)]
    for branch, mask, rate in zip(
        branches, keep, np.repeat([0, 1 / 6, 1 / 3, 1 / 2], 2), strict=True
    ):
        factor = torch.tensor(mask / (1 - rate)).view(-1, 1, 1)
        branch.register_forward_hook(lambda _, args, out, factor=factor: out * factor)
    return model


@pytest.mark.parametrize("kernels", ["plain", "fused"])
@pytest.mark.parametrize("mode", ["skip", "multiply"])
@settings(max_examples=12)
@given(keep=arrays(bool, st.tuples(st.just(8), st.integers(1, 9)), fill=st.nothing()))
def test_given_masks_equal_multiplying_by_them(kernels, mode, keep):
    batch = images(16, keep.shape[1], torch.float64)
    wanted = outcome(multiplied_by_hooks(keep), batch, None)
    assert_same(outcome(nano(kernels=kernels, drop_mode=mode), batch, keep), wanted)


@pytest.mark.parametrize("kernels", ["plain", "fused"])
def test_branches_that_drop_everyone_still_get_a_gradient(kernels):
    model = nano(kernels=kernels)
    model(images(16, 4, torch.float64), np.zeros((8, 4), bool)).sin().sum().backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.any() == (".blocks." not in name), name


def test_the_batch_may_change_between_stages():
    model, batch = nano(), images(16, 3, torch.float64)
    keep = drop_path.draw(model.drop_rates, 0, 0, np.arange(3))
    wanted = model(batch, keep).repeat(4, 1)
    model.stages[1].register_forward_pre_hook(lambda _, a: (a[0].repeat(4, 1, 1), *a[1:]))
    assert_same(model(batch, [*keep[:4], *np.tile(keep[4:], 4)]), wanted)


def test_draws_follow_the_rates_independently():
    rates = drop_path.branch_rates(0.5, 3)
    assert rates.tolist() == [0, 0, 0.25, 0.25, 0.5, 0.5]
    keep = drop_path.draw(rates, 0, 0, np.arange(20_000))
    np.testing.assert_allclose(keep.mean(1), 1 - rates, atol=0.015)
    others = [drop_path.draw(rates, *key, np.arange(20_000))[2:] for key in [(0, 1), (1, 0)]]
    np.testing.assert_allclose(np.corrcoef(np.vstack([keep[2:], *others])), np.eye(12), atol=0.03)


def test_a_rank_draws_its_slice_of_the_global_masks():
    rates = drop_path.branch_rates(0.5, 3)
    whole = drop_path.draw(rates, 3, 7, np.arange(64))
    assert np.array_equal(drop_path.draw(rates, 3, 7, np.arange(40, 64)), whole[:, 40:])


def test_every_planned_tensor_is_aligned_for_compiled_kernels():
    rates = drop_path.branch_rates(0.5, 3)
    keep = drop_path.draw(rates, 0, 0, np.arange(5))
    planned = drop_path.plan(keep, rates, torch.zeros(1).half(), skip=True, compiled=True)
    assert {part.data_ptr() % 16 for kept in planned for part in kept} == {0}


@pytest.mark.parametrize("compiled", [False, True])
@given(
    batch=st.integers(1, 300),
    last=st.floats(0, 0.9),
    blocks=st.integers(1, 24),
    step=st.integers(0, 99),
)
def test_a_fixed_plan_computes_every_kept_sample_once_at_its_factor(
    compiled, batch, last, blocks, step
):
    rates = drop_path.branch_rates(last, blocks)
    plan = drop_path.FixedPlan(rates, torch.zeros(batch).double(), skip=True, compiled=compiled)
    keep = drop_path.draw(rates, 0, step, np.arange(batch))
    level = plan.load(keep)
    assert level == 0 or (keep.sum(1) > plan.capacities[level - 1]).any()
    for planned in plan.levels[level:]:
        for (samples, scale), mask, rate in zip(planned, keep, rates, strict=True):
            factors = np.zeros(batch)
            computed = np.arange(batch) if samples is None else samples.numpy()
            np.add.at(factors, computed, 1 if scale is None else scale.numpy())
            assert len(set(computed)) == len(computed) >= min(batch, 1 + compiled)
            np.testing.assert_array_equal(factors, mask / (1 - rate))


def test_a_fixed_plans_levels_fit_as_often_as_they_promise_and_skip_samples():
    rates = drop_path.branch_rates(0.5, 24)
    plan = drop_path.FixedPlan(rates, torch.zeros(128), skip=True, compiled=False)
    levels = np.array([plan.load(drop_path.draw(rates, 0, s, np.arange(128))) for s in range(400)])
    for level, chance in enumerate(plan.FIT_CHANCES):
        assert chance - 0.05 < (levels <= level).mean() < 1
    assert (128 - plan.capacities[levels]).mean() > 0.6 * 128 * rates.mean()
