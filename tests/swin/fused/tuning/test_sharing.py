"""Dividing work through file locks. Threads stand in for ranks, as each opens its own lock."""

import threading
from concurrent.futures import ThreadPoolExecutor

from swinmesh.swin.fused.tuning.sharing import share


def test_each_takes_what_nobody_has_begun_and_ends_when_all_is_done(tmp_path):
    done, both_at_work = {}, threading.Barrier(2, timeout=30)

    def rank(number, items):
        def do(item):
            if item not in done:
                if number not in done.values():
                    both_at_work.wait()
                assert done.setdefault(item, number) == number

        share({tmp_path / f"{item}.lock": item for item in items}, do)
        return set(items) <= set(done)

    with ThreadPoolExecutor(2) as ranks:
        assert all(ranks.map(rank, (0, 1), ("abcd", "adeb")))
    assert set(done.values()) == {0, 1}


def test_where_there_can_be_no_lock_all_is_still_done(tmp_path):
    (tmp_path / "file").touch()
    done = []
    share({tmp_path / "file" / f"{item}.lock": item for item in "ab"}, done.append)
    assert done == ["a", "b"]
