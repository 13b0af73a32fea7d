import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swinmesh.errors import UserError
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.swin.settings import named


def choose(model, ranks, **settings):
    return Layout.choose(ParallelSettings(**settings), named(model), (224, 224), ranks)


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 200), st.booleans())
def test_shares_cover_the_batch_once_or_the_advice_works(dp, tp, batch, pairs):
    layout = Layout(dp, tp, False, ())
    try:
        layout.shares(batch, 0, pairs=pairs)
    except UserError as error:
        batch = int(re.search(r"(?:such as|Use) (\d+)", str(error))[1])
    shares = [layout.shares(batch, rank, pairs=pairs)[rank % tp] for rank in range(dp * tp)]
    assert [position for share in shares for position in share] == list(range(batch))
    assert all(shares)
    assert not pairs or all(len(share) % 2 == 0 for share in shares)


@pytest.mark.parametrize(
    ("dp", "batch", "pairs", "message"),
    [
        (3, 16, False, "16 does not divide among 3 data ranks.*15 or 18"),
        (1, 15, True, "odd share, 15, which mixup cannot pair.*14 or 16, or set mixup.enabled"),
        (2, 6, True, "odd share, 3.*4 or 8"),
    ],
)
def test_a_batch_that_does_not_fit_names_sizes_that_do(dp, batch, pairs, message):
    with pytest.raises(UserError, match=message):
        Layout(dp, 1, False, ()).shares(batch, 0, pairs=pairs)


@pytest.mark.parametrize(
    ("model", "tp", "stages"),
    [
        ("tiny", 2, "batch batch heads heads"),
        ("small", 4, "batch batch heads heads"),
        ("tiny", 8, "batch batch batch heads"),
        ("base", 8, "batch batch heads heads"),
    ],
)
def test_auto_splits_the_late_stages_whose_heads_divide(model, tp, stages):
    assert choose(model, 8, tp=tp).stages == tuple(stages.split())


def test_impossible_layouts_are_refused_with_possible_ones():
    with pytest.raises(UserError, match=r"tp=4 does not divide.*6\. .*tp=1 or 2 or 3 or 6"):
        choose("tiny", 6, tp=4)
    with pytest.raises(UserError, match=r"stage 1.*3 heads.*\[batch,batch,heads,heads\].*1 or 3"):
        choose("tiny", 6, tp=2, stages=("heads",) * 4)
    with pytest.raises(UserError, match=r"2 entries.*4 stages"):
        choose("tiny", 2, tp=2, stages=("batch", "heads"))
    with pytest.raises(UserError, match=r"micro_batch_size=1.*Use 2 or more"):
        choose("tiny", 2, tp=2).pass_size(8, 1)


def test_a_batch_that_is_too_small_for_tp_names_the_least():
    with pytest.raises(UserError, match=r"without images\. Use 4 or more\.$"):
        Layout(1, 4, False, ()).shares(2, 0, pairs=False)
