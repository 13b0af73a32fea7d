"""Kill a run at random moments, resume it each time, and compare it with an unbroken run.

python scripts/soak.py --kills 50 --ranks 2
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

from swinmesh.checkpoint_format import Checkpoint, saved
from swinmesh.tools.cli import main

RECIPE = [
    "model=micro",
    "model.width=12",
    "model.depths=[2,2]",
    "model.heads=[2,4]",
    "data.image_size=16",
    "data.synthetic_train=64",
    "data.synthetic_val=16",
    "ema.enabled=true",
    "train.batch_size=8",
    "train.log_every=1",
    "train.checkpoint_every=2",
]
STEPS_PER_KILL = 6

# A restart forks from a server that has done the imports, and so takes a moment, not seconds.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["swinmesh.tools.train", "torch._dynamo"])


def _rank(command: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(command))


def launch(folder: Path, steps: int, ranks: int) -> list:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
    command = ["train", *RECIPE, f"train.max_steps={steps}", f"run.dir={folder}"]
    processes = []
    for rank in map(str, range(ranks)):
        environment = job | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""}
        arguments = command, environment, folder.with_suffix(".log")
        processes.append(context.Process(target=_rank, args=arguments, daemon=True))
        processes[-1].start()
    return processes


def run_to_end(folder: Path, steps: int, ranks: int) -> None:
    for process in launch(folder, steps, ranks):
        process.join(1800)
        assert process.exitcode == 0, folder.with_suffix(".log").read_text()[-2000:]


def history(folder: Path) -> list[tuple]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(r["step"], r.get("loss"), r.get("grad_norm"), r.get("val_loss")) for r in records]


def soak(root: Path, kills: int, ranks: int, seed: int) -> int:
    """Return how many of the kills fell during a save."""
    chance, steps, folder = random.Random(seed), STEPS_PER_KILL * (kills + 6), root / "killed"

    def saving() -> bool:
        return any(folder.glob("checkpoints/.step-*"))

    during_a_save = 0
    for _ in range(kills):
        before, started = saved(folder)[-1:], time.monotonic()
        processes = launch(folder, steps, ranks)
        # Kill while it starts up, or some time after its first new checkpoint, or during a save.
        moment = chance.choices(["start", "any", "save"], [1, 2, 3])[0]
        while moment != "start" and (
            saved(folder)[-1:] == before or (moment == "save" and not saving())
        ):
            alive = all(process.is_alive() for process in processes)
            assert alive, folder.with_suffix(".log").read_text()[-2000:]
            assert time.monotonic() < started + 300, "the run makes no progress"
            time.sleep(0.002)
        time.sleep(chance.uniform(0, {"start": 1.0, "any": 0.1, "save": 0.005}[moment]))
        for process in chance.sample(processes, ranks):
            process.kill()
        for process in processes:
            process.join()
        assert not (folder / "result.json").exists(), "the run ended before the kills did"
        during_a_save += moment != "start" and saving()

    run_to_end(folder, steps, ranks)
    run_to_end(root / "unbroken", steps, ranks)
    ours, theirs = Checkpoint.open(folder), Checkpoint.open(root / "unbroken")
    for part in ("model", "optimizer", "hooks/ema"):
        torch.testing.assert_close(ours.tensors(part), theirs.tensors(part), rtol=0, atol=0)
    assert history(folder) == history(root / "unbroken")
    assert not any(folder.glob("checkpoints/*damaged*")), "a kill left a damaged checkpoint"
    return during_a_save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        count = soak(Path(scratch), options.kills, options.ranks, options.seed)
    print(
        f"{options.kills} kills, {count} of them during a save. The weights, the optimizer, "
        "the EMA and the metrics equal the unbroken run's, bit for bit."
    )
