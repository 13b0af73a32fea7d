"""Weights for another number of bands than three."""

import pytest
import torch
from timm.models import adapt_input_conv

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin.weights.create import fill
from swinmesh.swin.weights.sources import open_weights
from tests.swin.peers import NANO, NANO_V2, hf_swin, logits, randomised, timm_swin
from tests.swin.weights.test_export import write

IMAGES = torch.randn(2, 13, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_rgb_weights_adapt_by_timms_rule(bands):
    theirs = randomised(timm_swin(NANO))
    ours = create_model(NANO, pretrained=theirs.state_dict(), in_chans=bands)
    wanted = adapt_input_conv(bands, theirs.patch_embed.proj.weight)
    torch.testing.assert_close(ours.embed.proj.weight, wanted)
    assert ours.embed.proj.bias.equal(theirs.patch_embed.proj.bias)
    with pytest.raises(UserError, match=f"takes 3 bands, and the model {bands}"):
        fill(ours, open_weights(theirs.state_dict()))


@pytest.mark.parametrize("kernels", ["fused", "plain"])
@pytest.mark.parametrize("size", [NANO, NANO_V2], ids=["v1", "v2"])
def test_weights_for_other_bands_load_as_they_are(size, kernels):
    for theirs in timm_swin(size, in_chans=13), hf_swin(size, num_channels=13):
        weights = randomised(theirs).state_dict()
        ours = create_model(size, pretrained=weights, kernels=kernels)
        torch.testing.assert_close(logits(ours, IMAGES), logits(theirs, IMAGES), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="takes 13 bands, and the model 4"):
        load_weights(create_model(size, 5, in_chans=4), weights)
    with pytest.raises(UserError, match=r"shaped \[batch, 13, height, width\]"):
        ours(IMAGES[:, :3])


def test_exports_carry_the_count(tmp_path):
    import onnxruntime
    from transformers import AutoModelForImageClassification

    ours = randomised(create_model(NANO, 5, in_chans=13))
    for format, name in ("hf", "hf"), ("timm", "timm.pth"), ("onnx", "m.onnx"):
        write(ours, tmp_path / name, format, mean=[0.5] * 13, std=[0.2] * 13)
    in_timm = timm_swin(NANO, in_chans=13)
    in_timm.load_state_dict(torch.load(tmp_path / "timm.pth"))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for found in (
        logits(in_timm, IMAGES),
        logits(AutoModelForImageClassification.from_pretrained(tmp_path / "hf"), IMAGES),
        logits(create_model(NANO, pretrained=tmp_path / "timm.pth"), IMAGES),
        torch.from_numpy(session.run(None, {"images": IMAGES.numpy()})[0]),
    ):
        torch.testing.assert_close(found, logits(ours, IMAGES), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"cannot hold model\.in_chans=13"):
        write(ours, tmp_path / "tv.pth", "torchvision")
