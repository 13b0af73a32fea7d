"""Whole jobs, as users start them: under torchrun, or with nproc."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from swinmesh.checkpoint_format import Checkpoint
from tests import jobs
from tests.plugins import plug

LOCAL = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
KEYS = ["train.precision=fp64", "train.checkpoint_every=2"]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return jobs.on_ranks(1, jobs.train, tmp_path_factory.mktemp("unbroken"), *KEYS)[0]


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_rank_recovers_under_max_restarts(tmp_path, unbroken):
    kill = plug("Mishap", what="SIGKILL", step=6, rank=1, once=tmp_path / "once")
    command = jobs.arguments(tmp_path / "run", *KEYS, *kill)
    status, output = jobs.finish(jobs.start(command, torchrun=[*LOCAL, "--max-restarts=1"]))
    assert status == 0, output
    assert "Resuming after step" in output
    jobs.assert_same_run(tmp_path / "run", unbroken)


def test_an_error_on_one_rank_ends_all_with_its_message_last(tmp_path):
    fail = plug("Mishap", what="error", step=2, rank=1, once=tmp_path / "once")
    command = jobs.arguments(tmp_path / "run", "nproc=2", "data.workers=1", *fail)
    status, output = jobs.finish(jobs.start(command))
    assert status == 1
    assert output.splitlines()[-1] == "Error: Only this rank knows what is wrong."
    assert output.count("Error") == 1
    assert "Traceback" not in output
    workers = [int(pid) for pid in (tmp_path / "once").read_text().split()]
    assert workers
    wait_for(lambda: all(map(gone, workers)), 20)


@pytest.mark.slow
def test_a_mistake_under_torchrun_is_said_once(tmp_path):
    for mistake, words in [("train.batchsize=4", "Did you mean"), ("train.batch_size=5", "4 or 8")]:
        status, output = jobs.finish(jobs.start(jobs.arguments(tmp_path, mistake), torchrun=LOCAL))
        assert status != 0
        assert output.count(words) == 1
        assert str(jobs.ROOT / "swinmesh") not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "torchrun"),
    [("SIGTERM", LOCAL), ("SIGTERM", None), ("SIGUSR1", None), ("SIGINT", None)],
)
def test_a_signal_to_the_launcher_saves_and_a_second_launch_is_refused(
    tmp_path, capsys, name, torchrun
):
    keys = ["train.max_steps=100000", "train.checkpoint_every=100000", "data.workers=1"]
    process = jobs.start(jobs.arguments(tmp_path, *keys, "nproc=2"), torchrun=torchrun)
    try:
        metrics = tmp_path / "metrics.jsonl"
        wait_for(lambda: metrics.exists() and metrics.stat().st_size)
        assert "in use by another launch" in jobs.refusal(capsys, tmp_path, *keys)
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(getattr(signal, name))
    except BaseException:
        process.terminate()
        raise
    status, output = jobs.finish(process)
    assert status == (1 if torchrun else 75), output
    assert Checkpoint.open(tmp_path).step == jobs.lines(tmp_path)[-1]["step"]
    wait_for(lambda: all(map(gone, family)), 20)


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable."""
    names = [f"swinmesh-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}",
        ]
        for index, name in enumerate(names):
            commands += [f"-n {name} address add 10.77.0.{index + 1}/24 dev wire"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "wire")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def on_two_hosts(hosts, command, folders):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": str(jobs.ROOT)}
    processes = []
    for index, (host, folder) in enumerate(zip(hosts, folders, strict=True)):
        folder.mkdir(exist_ok=True)
        flags = ["--nnodes=2", f"--node-rank={index}", "--master-addr=10.77.0.1"]
        inside = ["ip", "netns", "exec", host]
        processes.append(
            jobs.start(command, torchrun=flags, prefix=inside, cwd=folder, env=environment)
        )
    return [jobs.finish(process) for process in processes]


@pytest.mark.slow
def test_two_hosts_give_the_one_process_run(tmp_path, hosts, unbroken):
    ends = on_two_hosts(hosts, jobs.arguments("run", *KEYS), [tmp_path] * 2)
    assert [status for status, _ in ends] == [0, 0], ends
    jobs.assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_a_run_dir_that_hosts_do_not_share_is_found_at_the_start(tmp_path, hosts):
    ends = on_two_hosts(hosts, jobs.arguments("run"), [tmp_path / "a", tmp_path / "b"])
    for status, output in ends:
        assert status != 0
        assert "run.dir=run is not shared: rank 1" in output
    assert not list(tmp_path.rglob("metrics.jsonl"))
