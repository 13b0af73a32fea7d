import json
import re

import pytest
import yaml

from tests import jobs
from tests.plugins import plug


def test_a_run_directory_and_the_lines_on_the_console(tmp_path, capsys):
    keys = ["train.log_every=4", "schedule.warmup_steps=5", "train.profile=true"]
    jobs.train(tmp_path, *keys)
    steps = jobs.lines(tmp_path)
    assert [(line["step"], line["epoch"]) for line in steps] == [(4, 1), (8, 2), (10, 3)]
    assert steps[0]["lr"] == pytest.approx(3e-3 * (0.001 + 0.999 * 3 / 5))
    assert steps[0]["throughput"] == pytest.approx(24 / steps[0]["step_time"])
    (scored,) = jobs.lines(tmp_path, "top1")
    result = jobs.result(tmp_path)
    assert (result["top1"], result["loss"]) == (scored["top1"], scored["val_loss"])
    assert (result["count"], result["skipped"]) == (10, [])
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["optim"]["lr"] == 3e-3
    trace = json.loads((tmp_path / "profile/step4-rank0.json").read_text())
    assert sum(event["name"] == "aten::_fused_adamw_" for event in trace["traceEvents"]) >= 5

    line = (
        r"step 8/10 .*ETA .*samples 192 .*loss .*lr .*step time .*data time .*img/s .*peak memory"
    )
    for text in (capsys.readouterr().out, (tmp_path / "train.log").read_text()):
        assert re.search(line, text)
        assert "Loader: torch" in text


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["data=folder"], "data.root"),
        (["data=folder", "data.root=/no/such/folder"], "/no/such/folder"),
        (["train.batch_size=23"], "mixup cannot pair"),
        (["train.batch_size=100"], "fewer than one batch"),
        (["parallel.tp=2"], "nproc=2"),
        (["optim.weight_deacy=0"], "Did you mean optim.weight_decay?"),
        (["optim.betas=[0.9,2]"], "optim.betas"),
        (["optim._target_=no.Such"], "no.Such"),
        (["schedule.warmup_step=3"], "Did you mean schedule.warmup_steps?"),
        (["schedule.end_factor=2"], "schedule.end_factor=2 is not valid"),
        (["hooks.mine._target_=fractions.Fraction"], "subclass of swinmesh.engine.Hook"),
        (["schedule._target_=argparse.Namespace"], "__call__"),
        (["data.image_size=1"], "smaller than one patch"),
        (["checkpoint=somewhere"], "model.weights=somewhere"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, capsys, keys, words):
    assert words in jobs.refusal(capsys, tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()


def test_a_run_dir_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "cannot be written to" in jobs.refusal(capsys, tmp_path / "file/run")


def test_out_of_memory_names_the_keys_that_help(tmp_path, capsys):
    hook = plug("Mishap", what="memory", step=1, once=tmp_path / "once")
    message = jobs.refusal(capsys, tmp_path / "run", *hook)
    assert all(word in message for word in ("train.micro_batch_size", "train.recompute", "plan"))


def test_a_long_warm_up_is_cut_short_with_a_warning(tmp_path, capsys):
    jobs.train(tmp_path, "train.max_steps=2", "schedule.warmup_epochs=20")
    assert "warm-up of 80 steps is longer than the run" in capsys.readouterr().err


def test_a_loop_that_waits_for_data_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("swinmesh.engine.hooks.progress.STARVED", 0)
    jobs.train(tmp_path, "train.max_steps=3")
    assert capsys.readouterr().err.count("The loop waits for data") == 1


@pytest.mark.gpu
def test_the_defaults_on_cuda_follow_the_fp32_run(tmp_path):
    # Mixed precision, compiled blocks and, where it is installed, DALI.
    plain = ["train.precision=fp32", "train.compile=false"]
    jobs.train_all({tmp_path / "auto": ["optim=sgd"], tmp_path / "plain": ["optim=sgd", *plain]}, 1)
    losses = [[line["loss"] for line in jobs.lines(tmp_path / name)] for name in ("auto", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
