import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swinmesh.data.loading.sampler import shuffled, step_samples


@given(st.integers(0, 2**40), st.integers(0, 10**6), st.integers(1, 3000))
def test_an_epoch_is_a_permutation(seed, epoch, count):
    assert sorted(shuffled(seed, epoch, np.arange(count), count)) == list(range(count))


@given(st.integers(1, 40), st.integers(0, 100), st.integers(0, 10**9), st.data())
def test_shares_are_slices_of_the_global_batch(batch, extra, step, data):
    cut = data.draw(st.integers(0, batch))
    parts = [range(batch), range(cut), range(cut, batch)]
    whole, first, second = (step_samples(1, step, batch + extra, batch, p)[1] for p in parts)
    assert [*first, *second] == list(whole)


def test_an_epoch_drops_only_its_last_partial_batch():
    steps = [step_samples(0, step, 23, 5, range(5)) for step in range(8)]
    assert [epoch for epoch, _ in steps] == [0] * 4 + [1] * 4
    first, second = (np.concatenate([s for _, s in part]) for part in (steps[:4], steps[4:]))
    assert len(set(first)) == len(set(second)) == 20
    assert list(first) != list(second)


def test_any_two_samples_are_as_likely_to_be_neighbours():
    pairs = np.zeros((7, 7))
    for epoch in range(1500):
        order = shuffled(0, epoch, np.arange(7), 7)
        pairs[order[0], order[1]] += 1
    assert stats.chisquare(pairs[~np.eye(7, dtype=bool)]).pvalue > 0.01


def test_batches_of_a_dataset_sorted_by_class_are_as_mixed_as_numpys():
    count, positions = 1_281_167, np.arange(200 * 1024)
    ours = shuffled(0, 0, positions, count)
    theirs = np.random.default_rng(0).permutation(count)[positions]
    distinct = [[len(set(b)) for b in (o // 1282).reshape(200, -1)] for o in (ours, theirs)]
    assert stats.ks_2samp(*distinct).pvalue > 0.01
    assert abs(np.corrcoef(ours[:-1], ours[1:])[0, 1]) < 0.01
