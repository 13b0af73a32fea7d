"""Running swinmesh in tests: in this process, on real process groups, or under torchrun."""

import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.tools.cli import main

ROOT = Path(__file__).parent.parent

# Two stages with a shifted block each, and heads that 2 and 4 divide.
SMALL = [
    "model=micro",
    "model.width=16",
    "model.depths=[2,2]",
    "model.heads=[4,4]",
    "model.window=2",
    "model.drop_path=0.4",
    "data.image_size=16",
    "data.synthetic_train=96",
    "data.synthetic_val=10",
    "train.batch_size=24",
    "train.max_steps=10",
    "train.log_every=1",
    "train.eval_every=0",
    "train.checkpoint_every=1000",
    "optim.lr=3e-3",
]

# Ranks fork from a server that has done the imports, which cost more than most tests.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["tests.jobs", "swinmesh.tools.train", "torch._dynamo", "torch.distributed.tensor"]
)


def _rank(rank, size, folder, environment, function, args):
    gc.freeze()  # A collection would copy every page of the server's modules.
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK="0")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    (Path(folder) / str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *args, timeout=400):
    """Each rank's result of `function(*args)`, on CPU ranks that share a gloo group."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_rank, args=(rank, size, folder, environment, function, args))
            for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + timeout
            while any(r.is_alive() for r in ranks) and not any(r.exitcode for r in ranks):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.05)
            assert [rank.exitcode for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()
        return [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(size)]


def arguments(folder, *overrides):
    return ["train", *SMALL, f"run.dir={folder}", *overrides]


def train(folder, *overrides, ranks=1):
    """Train the small model to a clean exit, and return the run directory."""
    train_all({folder: overrides}, ranks)
    return folder


def train_all(runs, ranks):
    """Several runs, {folder: overrides}, one after another on the same ranks."""
    commands = [arguments(folder, *overrides) for folder, overrides in runs.items()]
    if ranks == 1:
        run_all(commands)
    else:
        on_ranks(ranks, run_all, commands)


def run_all(commands):
    """Each command to a clean exit, one after another."""
    for command in commands:
        assert main(command) == 0, command


def refusal(capsys, folder, *overrides):
    """The one message with which training is refused."""
    capsys.readouterr()
    assert main(arguments(folder, *overrides)) == 1
    printed = capsys.readouterr().err
    assert printed.count("Error: ") == 1
    assert printed.splitlines()[-1].startswith("Error: ")
    return printed.splitlines()[-1]


def start(command, *, torchrun=None, prefix=(), **options):
    """A real `swinmesh` process, with its output in one pipe; `torchrun` holds that one's flags."""
    launcher = ["-m", "torch.distributed.run", *torchrun] if torchrun else []
    return subprocess.Popen(
        [*prefix, sys.executable, *launcher, "-m", "swinmesh", *command],
        **{"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        | options,
    )


def finish(process, timeout=300):
    """Its exit status and output."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    return process.returncode, output


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lines(folder, key="loss"):
    """The lines of a run's metrics that have `key`."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def assert_same_run(
    folder,
    reference,
    tolerance=1e-9,
    parts=("model",),
    scores=("top1", "top5", "val_loss", "count"),
):
    """The same steps, losses, rates, gradient norms, scores and final tensors."""
    for keys in (("loss", "lr", "grad_norm"), scores):
        ours, theirs = lines(folder, keys[0]), lines(reference, keys[0])
        assert theirs
        assert [line["step"] for line in ours] == [line["step"] for line in theirs]
        for line, wanted in zip(ours, theirs, strict=True):
            for key in keys:
                assert abs(line[key] - wanted[key]) <= tolerance, (key, line, wanted)
    ours, theirs = Checkpoint.open(folder), Checkpoint.open(reference)
    for part in parts:
        assert theirs.tensors(part)
        torch.testing.assert_close(ours.tensors(part), theirs.tensors(part), rtol=0, atol=tolerance)
