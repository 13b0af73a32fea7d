"""The share of damaged files is judged over the whole run."""

import pytest

from swinmesh import UserError
from swinmesh.configs.compose import load
from swinmesh.tools import train
from swinmesh.tools.cli import main
from tests import jobs
from tests.data.samples import class_folders, write

FILES = class_folders(32, 8)


def keys(root, split, count, *more):
    """Of one epoch of four steps, with that many files empty."""
    empty = [name for name in FILES if name.startswith(split)][:count]
    write(root, FILES | dict.fromkeys(empty, b""))
    return ["data=folder", f"data.root={root}", "train.max_steps=4", *more]


def _verdict(folder, overrides):
    try:
        train.run(load(jobs.arguments(folder, *overrides)[1:]))
    except UserError as error:
        return str(error)
    return "passed"


@pytest.mark.slow
def test_the_verdict_is_the_same_on_any_ranks_and_through_stops(tmp_path):
    many = keys(tmp_path / "d", "train", 10, "data.max_bad_share=0.1")
    alone = _verdict(tmp_path / "alone", many)
    assert alone.startswith("At least 10 of 96 training images are damaged")
    assert (
        jobs.on_ranks(2, _verdict, tmp_path / "two", [*many, "train.log_every=99"]) == [alone] * 2
    )
    assert _verdict(tmp_path / "stopped", [*many, "train.stop_at=2"]) == "passed"
    assert _verdict(tmp_path / "stopped", many) == alone
    assert _verdict(tmp_path / "stopped", [*many, "data.max_bad_share=0.11"]) == "passed"


def test_a_score_on_the_few_images_that_are_left_is_refused(tmp_path, capsys):
    run, most = tmp_path / "run", keys(tmp_path / "d", "val", 23)
    assert "At least 23 of 24 validation images are damaged" in jobs.refusal(capsys, run, *most)
    assert not (run / "result.json").exists()
    command = ["eval", f"checkpoint={run}", f"run.dir={tmp_path}/e"]
    assert main(command) == 1
    assert "23 of 24 validation" in capsys.readouterr().err
    assert main([*command, "data.max_bad_share=1"]) == 0
    assert jobs.result(tmp_path / "e")["count"] == 1
