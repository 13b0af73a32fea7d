import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swinmesh.data.loading.sampler import ClassIndex, balanced_samples, shuffled, step_samples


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


@st.composite
def imbalanced(draw):
    """Labels in any order, of classes that may be empty, and a batch size that fits."""
    sizes = draw(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any))
    labels = np.array(draw(st.permutations(np.repeat(range(len(sizes)), sizes).tolist())))
    return labels, draw(st.integers(-(-len(labels) // 4), len(labels)))


def balanced_epoch(seed, epoch, labels, batch):
    """The samples and the slots of a whole epoch."""
    steps, classes = len(labels) // batch, ClassIndex(labels)
    drawn = [
        balanced_samples(seed, epoch * steps + n, classes, batch, range(batch))
        for n in range(steps)
    ]
    epochs, samples, slots = zip(*drawn, strict=True)
    assert set(epochs) == {epoch}
    return np.concatenate(samples), np.concatenate(slots)


@given(st.integers(0, 2**40), st.integers(0, 10**9), imbalanced())
def test_a_balanced_epoch_draws_each_class_as_often_and_no_slot_twice(seed, epoch, case):
    labels, batch = case
    samples, slots = balanced_epoch(seed, epoch, labels, batch)
    assert len(set(slots)) == len(samples) == len(labels) // batch * batch
    assert np.ptp([(labels[samples] == label).sum() for label in set(labels)]) <= 1


@given(st.integers(0, 2**40), imbalanced())
def test_a_class_shows_all_its_images_before_it_repeats_any(seed, case):
    labels, batch = case
    seen = np.zeros(len(labels), dtype=int)
    for epoch in range(3):
        np.add.at(seen, balanced_epoch(seed, epoch, labels, batch)[0], 1)
        assert all(np.ptp(seen[labels == label]) <= 1 for label in set(labels))


@given(st.integers(0, 10**12), imbalanced(), st.data())
def test_balanced_shares_are_slices_of_the_global_batch(step, case, data):
    labels, batch = case
    cut = data.draw(st.integers(0, batch))
    whole, first, second = (
        np.stack(balanced_samples(1, step, ClassIndex(labels), batch, part)[1:])
        for part in (range(batch), range(cut), range(cut, batch))
    )
    np.testing.assert_array_equal(np.hstack([first, second]), whole)


def test_balanced_neighbours_are_independent_and_rounds_are_shuffled_anew():
    labels = np.repeat([0, 1, 2], [2700, 270, 30])
    samples, _ = balanced_epoch(0, 0, labels, 1000)
    pairs = np.bincount(3 * labels[samples[::2]] + labels[samples[1::2]])
    assert stats.chisquare(pairs).pvalue > 0.01
    # An epoch takes 1,000 of the large class's 2,700. The 27th starts the eleventh round.
    taken = [
        set(drawn[drawn < 2700])
        for drawn in (
            samples,
            *(balanced_epoch(*key, labels, 1000)[0] for key in [(0, 27), (1, 0)]),
        )
    ]
    assert stats.kstest(list(taken[0]), stats.uniform(0, 2700).cdf).pvalue > 0.01
    assert all(300 < len(taken[0] & other) < 440 for other in taken[1:])
