"""A small trained run, photos in class folders, and a plain timm loop to score against."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from swinmesh.configs.compose import load
from swinmesh.tools import train
from swinmesh.tools.eval import command as evaluation

NANO_KEYS = ["model=micro", "model.width=8", "model.depths=[2,2]", "model.heads=[2,4]"]


def photos(root, classes, each=4, seed=0):
    """Smooth noise with a tint for each class, as PNG files of several shapes."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(each):
            pixels = random.integers(0, 160, (4, 4, 3), np.uint8)
            pixels[..., label % 3] += 90
            size = random.integers(24, 40, 2).tolist()
            Image.fromarray(pixels).resize(size).save(root / name / f"{index}.png")
    return root


def trained_run(folder, *overrides):
    """Four steps on three classes, with preprocessing that no default shares."""
    for seed, split in enumerate(["train", "val"]):
        photos(folder / "photos" / split, ["ant", "bee", "cat"], seed=seed)
    recipe = "data.image_size=16 data.crop_pct=0.8 data.mean=[0.3,0.4,0.5] augment=none "
    recipe += "train.batch_size=6 train.max_steps=4 optim.lr=0.01 ema.enabled=true ema.decay=0.7"
    places = ["data=folder", f"data.root={folder}/photos", f"run.dir={folder}/run"]
    assert train.run(load([*NANO_KEYS, *recipe.split(), *places, *overrides])) == 0
    return folder / "run"


def score(out, checkpoint, *overrides):
    evaluation.run(load([f"checkpoint={checkpoint}", f"run.dir={out}", *overrides], command="eval"))
    return result_of(out)


def advised(refusal, start):
    """The keys in a caught error that begin with `start`, as a shell would read them."""
    keys = re.findall(rf"(?<![\w#=])'?{re.escape(start)}[^\s']*'?", str(refusal.value))
    return [shlex.split(key.rstrip(".,"))[0] for key in keys if "=" in key]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


@torch.no_grad()
def timm_logits(model, files, **preprocessing):
    from timm.data import create_transform

    transform = create_transform(**{"input_size": 16, "interpolation": "bicubic"} | preprocessing)
    return model.eval()(torch.stack([transform(Image.open(file)) for file in files]))


def assert_timm_score(result, model, val, classes, **preprocessing):
    files = sorted(Path(val).glob("*/*.png"))
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    logits = timm_logits(model, files, **preprocessing)
    assert result["count"] == len(files)
    assert abs(result["top1"] - 100 * (logits.argmax(1) == labels).double().mean()) < 1e-9
    assert abs(result["loss"] - F.cross_entropy(logits, labels)) < 1e-5
