"""Swin under torchvision's feature pyramid: python examples/feature_pyramid.py [WEIGHTS]

It takes one training step of a RetinaNet, on random images with one box each.
"""

import sys

import torch
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

import swinmesh


class SwinPyramid(nn.Module):
    out_channels = 256

    def __init__(self, weights):
        super().__init__()
        self.swin = swinmesh.create_model(
            "tiny", pretrained=weights, drop_path=0.0, features_only=True, out_indices=(1, 2, 3)
        )
        channels = self.swin.feature_info.channels()
        # The maps come without a norm, and their scales differ widely.
        self.norms = nn.ModuleList(nn.GroupNorm(1, count) for count in channels)
        self.pyramid = FeaturePyramidNetwork(channels, 256, LastLevelP6P7(256, 256))

    def forward(self, images):
        maps = zip(self.norms, self.swin(images), strict=True)
        return self.pyramid({str(level): norm(x) for level, (norm, x) in enumerate(maps)})


if __name__ == "__main__":
    backbone = SwinPyramid(sys.argv[1] if sys.argv[1:] else None)
    detector = RetinaNet(backbone, num_classes=2, min_size=128, max_size=192)
    optimizer = torch.optim.AdamW(detector.parameters(), 1e-5)
    images = [torch.rand(3, 128, 192), torch.rand(3, 128, 160)]
    targets = [{"boxes": torch.tensor([[20.0, 30, 90, 100]]), "labels": torch.tensor([1])}] * 2

    before = [weight.clone() for weight in backbone.swin.parameters()]
    loss = sum(detector(images, targets).values())
    loss.backward()
    optimizer.step()
    moved = sum(not a.equal(b) for a, b in zip(before, backbone.swin.parameters(), strict=True))
    print(f"loss {loss:.3f}; {moved} of the backbone's {len(before)} tensors have changed")
