import numpy as np
import pytest

from tests.data.samples import opened


def flat(source):
    return np.array([source.read(n).ravel() for n in range(len(source))], dtype=float)


def test_digits_are_scikit_learns_split_in_two():
    theirs = pytest.importorskip("sklearn.datasets").load_digits()
    dataset = opened(None, kind="digits", holdout=0.2)
    ours = [
        (*np.rint(image[::3] * 16 / 255), label)
        for source in (dataset.train, dataset.val)
        for image, label in zip(flat(source), source.labels, strict=True)
    ]
    assert sorted(ours) == sorted(map(tuple, np.c_[theirs.data, theirs.target]))
    assert len(dataset.val) == pytest.approx(0.2 * 1797, abs=5)


def test_synthetic_classes_can_be_learnt():
    dataset = opened(None, synthetic_train=7, synthetic_val=21, synthetic_classes=7)
    distances = np.abs(flat(dataset.val)[:, None] - flat(dataset.train)).mean(2)
    assert distances.min() > 0
    assert dataset.train.labels[distances.argmin(1)].tolist() == dataset.val.labels.tolist()
