import pytest
from hypothesis import given
from hypothesis import strategies as st

from swinmesh.data.formats.shards import gaps
from tests.data.samples import jpeg, opened, tar, write


@pytest.mark.parametrize("pattern", ["x-val-{:04}.tar", "val/{:04}.tar"])
def test_a_missing_shard_is_named_on_every_launch(tmp_path, caplog, pattern):
    shards = {pattern.format(n): tar({f"{n}.jpg": jpeg(n), f"{n}.cls": b"%d" % n}) for n in (0, 3)}
    for _ in range(2):
        assert len(opened(write(tmp_path, shards if not _ else {}), train=False).val) == 2
    assert caplog.text.count("lack the numbers 1 to 2.") == 2


@pytest.mark.parametrize(
    ("names", "lacking"),
    [
        ("val-0002.tar val-0003.tar", "number 1."),
        ("val-00-of-03.tar val-01-of-03.tar", "number 2."),
        ("in1k-9.tar in1k-11.tar", "number 10."),
        ("part1.tar part2.tar", None),
        ("photos2023.tar photos2024.tar", None),
        ("val-1-of-2.tar val-2-of-2.tar", None),
    ],
)
def test_which_numbers_are_missed(names, lacking):
    assert [lacking in warning for warning in gaps(names.split())] == [True] * bool(lacking)


@given(st.sets(st.integers(0, 12), min_size=2))
def test_a_warning_comes_just_when_a_number_is_lacking(numbers):
    whole = numbers >= set(range(1, max(numbers)))
    assert bool(list(gaps(f"s-{n:04}.tar" for n in numbers))) != whole
