"""Microsoft's Swin-T from the hub, on real photographs, beside transformers."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from PIL import Image

from swinmesh import create_model, load_weights
from swinmesh.tools.cli import main

pytestmark = pytest.mark.slow

NAME = "microsoft/swin-tiny-patch4-window7-224"


class Reference(NamedTuple):
    """What transformers makes of the photographs, in the order of `files`."""

    files: list[Path]
    pixels: torch.Tensor
    logits: torch.Tensor
    names: dict[int, str]


def require_hub():
    # A download raises the same error for a 403 or a 500 as for no connection; this call does not.
    try:
        get_hf_file_metadata(hf_hub_url(NAME, "config.json"), timeout=30)
    except Exception as error:
        # By name, because the hub client's HTTP library depends on its release.
        offline = ("ConnectError", "ConnectionError", "ConnectTimeout", "OfflineModeIsEnabled")
        if type(error).__name__ not in offline:
            raise
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")


def photographs(folder):
    """Three JPEGs as they are shipped, and a tall, a wide, a small and a grey crop."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    for file in [*load_sample_images().filenames, get_sample_data("grace_hopper.jpg", False)]:
        (folder / Path(file).name).write_bytes(Path(file).read_bytes())
    for name, original, box, mode in [
        ("tall.jpg", "china.jpg", (60, 10, 270, 420), "RGB"),
        ("wide.png", "china.jpg", (250, 170, 640, 330), "RGB"),
        ("small.png", "flower.jpg", (250, 160, 371, 259), "RGB"),
        ("grey.jpg", "grace_hopper.jpg", (40, 280, 480, 600), "L"),
    ]:
        with Image.open(folder / original) as image:
            image.crop(box).convert(mode).save(folder / name)
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    require_hub()
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    files = photographs(tmp_path_factory.mktemp("photographs"))
    # The default back end resizes with torchvision, which rounds some pixels the other way.
    processor = AutoImageProcessor.from_pretrained(NAME, backend="pil")
    images = [Image.open(file).convert("RGB") for file in files]
    pixels = processor(images, return_tensors="pt").pixel_values
    model = AutoModelForImageClassification.from_pretrained(NAME).eval()
    with torch.no_grad():
        return Reference(files, pixels, model(pixels).logits, model.config.id2label)


@pytest.fixture(scope="module")
def wnids():
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_names()


def test_load_weights_gives_transformers_logits(theirs):
    model = create_model("tiny", num_classes=1000)
    load_weights(model, NAME)
    with torch.no_grad():
        logits = model.eval()(theirs.pixels)
    torch.testing.assert_close(logits, theirs.logits, rtol=0, atol=1e-4)


def test_predict_gives_transformers_classes_and_probabilities(theirs, wnids, capsys):
    keys = [f"checkpoint={NAME}", f"images={theirs.files[0].parent}", "data.loader=torch"]
    assert main(["predict", *keys, "predict.jsonl=true", "predict.top=1000"]) == 0
    records = map(json.loads, capsys.readouterr().out.splitlines())
    tops = {Path(record["image"]): record["top"] for record in records}
    assert list(tops) == theirs.files

    for top, logits in zip(tops.values(), theirs.logits.double(), strict=True):
        assert [entry["index"] for entry in top[:5]] == logits.topk(5).indices.tolist()
        rows = sorted(top, key=lambda entry: entry["index"])
        shares = torch.tensor([row["probability"] for row in rows], dtype=torch.float64)
        torch.testing.assert_close(shares.log(), logits.log_softmax(0), rtol=0, atol=1e-4)
        assert [row["class"] for row in rows] == wnids
        assert [row["name"] for row in rows] == [theirs.names[index] for index in range(1000)]


def test_eval_gives_transformers_score(theirs, wnids, tmp_path):
    # Each label is transformers' choice of this rank: three hits, and two more in the top five.
    ranks = [0, 0, 0, 1, 4, 5, 100]
    labels = theirs.logits.argsort(1, descending=True)[range(len(ranks)), ranks]
    for file, label in zip(theirs.files, labels, strict=True):
        folder = tmp_path / "data" / wnids[label]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file.name).write_bytes(file.read_bytes())

    keys = [f"checkpoint={NAME}", "data=folder", f"data.root={tmp_path}/data", "data.loader=torch"]
    assert main(["eval", *keys, "eval.predictions=true", f"run.dir={tmp_path}/out"]) == 0

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["count"] == 7
    assert (result["top1"], result["top5"]) == pytest.approx((100 * 3 / 7, 100 * 5 / 7))
    assert result["loss"] == pytest.approx(F.cross_entropy(theirs.logits, labels).item(), abs=1e-4)
    rows = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert {Path(row["image"]).name: row["predicted"] for row in rows} == {
        file.name: wnids[best]
        for file, best in zip(theirs.files, theirs.logits.argmax(1), strict=True)
    }
