"""Ranks that were given different things say so before the first step."""

import os
import shutil
import socket

import pytest
import torch
import torch.distributed as dist

import swinmesh
from swinmesh.configs.compose import load
from swinmesh.tools import train
from swinmesh.tools.eval import command as evaluation
from tests import jobs
from tests.data.samples import class_folders, write

FILES = class_folders(8)
KEYS = ["data=folder", "data.root=d", "train.max_steps=1"]


def _on_two_hosts(root, cases):
    """Each case's error. The last rank works in another folder, and may have other keys."""
    odd, messages = dist.get_rank() == dist.get_world_size() - 1, {}
    socket.gethostname = lambda: "odd" if odd else "usual"
    for name, (command, shared, own) in cases.items():
        os.chdir(root / (name if odd and (root / name).exists() else "usual"))
        keys = [*shared, *own * odd, f"run.dir={root}/runs/{name}"]
        if odd and name == "code":
            swinmesh.__version__ += "+mine"
        try:
            {"train": train, "eval": evaluation}[command].run(load(keys, command=command))
            messages[name] = None
        except swinmesh.UserError as error:
            messages[name] = str(error)
    return messages


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root, name = tmp_path_factory.mktemp("hosts"), "val/ant/ant0.jpg"
    copies = {
        "usual": FILES,
        "incomplete": {key: content for key, content in FILES.items() if key != name},
        "content": FILES | {name: FILES[name][:-9] + b"1234567" + FILES[name][-2:]},
        "weights": FILES,
    }
    for seed, (host, files) in enumerate(copies.items()):
        write(root / host / "d", files)
        shape = {"width": 16, "depths": (2, 2), "heads": (4, 4), "window": 2}
        model = swinmesh.create_model("micro", 3, image_size=16, seed=seed, **shape)
        torch.save(model.state_dict(), root / host / "start.pth")
    shutil.copytree(root / "usual/d", root / "elsewhere")
    shutil.copytree(root / "weights", root / "scored")
    trains = [*jobs.SMALL, *KEYS]
    cases = {
        "incomplete": ("train", trains, []),
        "content": ("train", trains, []),
        "weights": ("train", [*trains, "model.weights=start.pth"], []),
        "scored": ("eval", [*KEYS[:2], "data.image_size=16", "checkpoint=start.pth"], []),
        "recipe": ("train", trains, ["optim.lr=0.5"]),
        "cadence": ("train", trains, ["train.log_every=7"]),
        "harmless": ("train", trains, [f"data.root={root}/elsewhere", "model.kernels=plain"]),
        "code": ("train", trains, []),
    }
    first, *others = jobs.on_ranks(3, _on_two_hosts, root, cases)
    assert others == [first] * 2
    return root, first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("incomplete", "the number of validation images is 5 instead of 6"),
        ("content", "the checksum of a few images"),
        ("weights", "the checksum of its weights"),
        ("scored", "the checksum of its weights"),
        ("recipe", "optim.lr is 0.5 instead of 0.003"),
        ("cadence", "train.log_every is 7 instead of 1"),
        ("code", "+mine"),
    ],
)
def test_the_host_that_differs_is_named(outcomes, case, words):
    root, messages = outcomes
    assert messages[case].startswith("The host odd with rank 2 differs from usual with ranks 0, 1")
    assert words in messages[case]
    assert not list(root.glob(f"runs/{case}/*.json*"))


@pytest.mark.slow
def test_paths_and_keys_that_suit_a_machine_may_differ(outcomes):
    root, messages = outcomes
    assert messages["harmless"] is None
    assert jobs.result(root / "runs/harmless")["count"] == 6
