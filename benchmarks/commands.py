"""The time of every command and Python call, on a small input and on one a hundred times larger.

python -m benchmarks.commands                  # all of them
python -m benchmarks.commands predict sweep    # those whose names have one of these words

A cold command finds swinmesh's cache empty, and a warm one is the same command again. A cold call
is the first in its process, with its imports. The datasets are trained with a very small model, so
that the time is mostly swinmesh's own. The status is 1 if a time grows faster than its input.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from PIL import Image

from swinmesh.configs import yaml_files

SCALE = 100
STEEPEST, NOISE = 2.5, 1.0
"""From half the large input to all of it, the added time may grow so, plus so many seconds."""
IMAGES, TRIALS, ROUNDS = 40, 2, 3
SMALL_MODEL = ["model=micro", "model.width=16", "model.depths=[2,2]", "model.heads=[1,2]"]
MODELS = {1: "micro", SCALE // 2: "small", SCALE: "base"}
"""Base has about a hundred times the parameters."""
COLUMNS = {"classify": "kind", "multilabel": "[red,green]", "regress": "size", "simmim": "kind"}
TRIAL = [*SMALL_MODEL, "train.max_steps=1", "train.batch_size=4", "data.synthetic_val=8"]
_TIMED_TWICE = """
import sys, time
for folder in sys.argv[1:]:
    start = time.perf_counter()
    import swinmesh
    {}
    print(time.perf_counter() - start, file=open("seconds", "a"))
"""
_numbers = count()


class Case(NamedTuple):
    name: str
    grows: str
    measure: Callable[[int], tuple[float, float]]
    """The cold and the warm seconds at a scale."""


def _new(kind: str) -> str:
    return f"{kind}-{next(_numbers)}"


def _python(*words: str, cache_dir: str = "cache") -> float:
    start = time.perf_counter()
    environment = os.environ | {"SWINMESH_CACHE": os.path.abspath(cache_dir)}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return time.perf_counter() - start


_swinmesh = partial(_python, "-m", "swinmesh")


def _command(words: Callable[[int], list[str]], scale: int) -> tuple[float, float]:
    own = _new("cache")
    return _swinmesh(*words(scale), cache_dir=own), _swinmesh(*words(scale), cache_dir=own)


def _call(code: Callable[[int], str], scale: int) -> tuple[float, float]:
    """The code finds the name of a new folder in `folder`."""
    script = _TIMED_TWICE.format(code(scale))
    _python("-c", script, _new("out"), _new("out"), cache_dir=_new("cache"))
    cold, warm = map(float, Path("seconds").read_text().split()[-2:])
    return cold, warm


@cache
def _dataset(scale: int) -> str:
    random, root = np.random.default_rng(0), Path(_new("data"))
    (root / "images").mkdir(parents=True)
    lines = ["image,kind,red,green,size"]
    for n in range(IMAGES * scale):
        pixels = random.integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"images/{n}.jpg")
        lines.append(f"images/{n}.jpg,{'abcd'[n % 4]},{n % 2},{n // 2 % 2},{random.random():.3f}")
    (root / "labels.csv").write_text("\n".join(lines))
    return str(root)


def _data(task: str, scale: int) -> list[str]:
    place = ["data=folder", f"data.root={_dataset(scale)}", "data.train=labels.csv"]
    return [*place, f"task={task}", f"data.label_column={COLUMNS[task]}", "data.image_size=32"]


def _training(task: str, scale: int) -> list[str]:
    return [*SMALL_MODEL, *_data(task, scale), "train.epochs=1", "train.batch_size=16"]


@cache
def _run(task: str, scale: int) -> str:
    _swinmesh("train", *_training(task, scale), f"run.dir={(folder := _new('run'))}")
    return folder


@cache
def _weights(scale: int) -> str:
    model = f"swinmesh.create_model({MODELS[scale]!r})"
    path = f"{_new('weights')}.pth"
    _python("-c", f"import swinmesh, torch; torch.save({model}.state_dict(), {path!r})")
    return path


@cache
def _sweep(scale: int) -> str:
    """Finished trials. All but the first are copies, with their own seeds."""
    root = Path(_new("sweep"))
    _swinmesh("train", *TRIAL, f"run.dir={root}/seed=0")
    config = yaml_files.load(root / "seed=0/config.yaml")
    for seed in range(1, TRIALS * scale):
        folder = shutil.copytree(root / "seed=0", root / f"seed={seed}", symlinks=True)
        (folder / "config.yaml").write_text(yaml_files.dump(config | {"seed": seed}))
    return str(root)


def _swept(scale: int) -> list[str]:
    return ["sweep", *TRIAL, f"seed=range({TRIALS * scale})", f"run.dir={_sweep(scale)}"]


def _out() -> str:
    return f"run.dir={_new('out')}"


def _of_task(task: str) -> Iterator[Case]:
    commands: dict[str, Callable[[int], list[str]]] = {
        "check-data": lambda n: [*_data(task, n), _out()],
        "train": lambda n: [*_training(task, n), _out()],
        "eval": lambda n: [f"checkpoint={_run(task, n)}", _out()],
        "predict": lambda n: [f"checkpoint={_run(task, 1)}", f"images={_dataset(n)}/images"],
    }
    for name, keys in commands.items():
        words = partial(lambda name, keys, n: [name, *keys(n)], name, keys)
        yield Case(f"{name}, {task}", "images", partial(_command, words))
    calls: dict[str, Callable[[int], str]] = {
        "train": lambda n: f"swinmesh.train(*{_training(task, n)}, 'run.dir=' + folder)",
        "evaluate": lambda n: (
            f"swinmesh.evaluate('checkpoint={_run(task, n)}', 'run.dir=' + folder)"
        ),
    }
    for name, code in calls.items():
        yield Case(f"swinmesh.{name}, {task}", "images", partial(_call, code))


def cases() -> Iterator[Case]:
    for task in COLUMNS:
        yield from _of_task(task)
    commands: dict[tuple[str, str], Callable[[int], list[str]]] = {
        ("train, distill", "images"): lambda n: [
            *("train", *_training("classify", n), _out()),
            *("task=distill", f"task.teacher={_run('classify', n)}"),
        ],
        ("sweep --cfg job", "trials"): lambda n: [*_swept(n), "--cfg", "job"],
        ("sweep --cfg job, with run.accept", "trials"): lambda n: [
            *(*_swept(n), "run.accept=[train.max_steps]", "--cfg", "job")
        ],
        ("sweep, finished", "trials"): _swept,
        ("report", "trials"): lambda n: ["report", _sweep(n), _out()],
        ("export", "weights"): lambda n: [
            *("export", f"checkpoint={_weights(n)}", f"out={_new('out')}.safetensors")
        ],
        ("plan", "ranks"): lambda n: ["plan", f"world_size={2 * n}", "train.batch_size=1600"],
        ("align", "steps"): lambda n: ["align", *TRIAL, f"train.max_steps={2 * n}", _out()],
    }
    for (name, grows), words in commands.items():
        yield Case(name, grows, partial(_command, words))
    calls: dict[str, Callable[[int], str]] = {
        "create_model": lambda n: f"swinmesh.create_model({MODELS[n]!r})",
        "create_model, pretrained": lambda n: (
            f"swinmesh.create_model({MODELS[n]!r}, pretrained={_weights(n)!r})"
        ),
        "load_weights": lambda n: (
            f"model = globals().get('model') or swinmesh.create_model({MODELS[n]!r}); "
            f"swinmesh.load_weights(model, {_weights(n)!r})"
        ),
    }
    for name, code in calls.items():
        yield Case(f"swinmesh.{name}", "weights", partial(_call, code))


def _is_steep(measure: Callable[[int], tuple[float, float]], small: float, large: float) -> bool:
    """A machine's speed drifts, so a suspect is timed again at all three sizes, in turns."""

    def exceeds(small: float, half: float, large: float) -> bool:
        return large - small > STEEPEST * (half - small) + NOISE

    if large - small <= NOISE or not exceeds(small, measure(SCALE // 2)[1], large):
        return False
    rounds = [[min(measure(scale)) for scale in (1, SCALE // 2, SCALE)] for _ in range(ROUNDS)]
    return exceeds(*map(min, zip(*rounds, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    wanted, too_steep = parser.parse_args().words, []
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        print(f"import torch: {min(_python('-c', 'import torch') for _ in range(3)):.2f} s")
        print(f"swinmesh --help: {_swinmesh('--help'):.2f} s")
        print(f"{'Seconds':38}{'grows in':>9}{'cold':>7}{'warm':>7}  {SCALE} x cold{'warm':>7}")
        for name, grows, measure in cases():
            if not wanted or any(word in name for word in wanted):
                small, large = measure(1), measure(SCALE)
                times = f"{small[0]:7.2f}{small[1]:7.2f}{large[0]:12.2f}{large[1]:7.2f}"
                print(f"{name:38}{grows:>9}{times}", flush=True)
                too_steep += [name] * _is_steep(measure, small[1], large[1])
    if too_steep:
        print(f"These grow faster than their input: {', '.join(too_steep)}.")
    return bool(too_steep)


if __name__ == "__main__":
    sys.exit(main())
