"""SimMIM's head, which predicts pixels."""

import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.swin import stock


@stock.register()
class PixelDecoder(nn.Linear):
    """Each token gives the `stride` x `stride` pixels that it covers."""

    def __init__(self, width: int, bands: int, stride: int) -> None:
        super().__init__(width, bands * stride**2)
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        """[B, h, w, C] -> [B, bands, h x stride, w x stride]"""
        return F.pixel_shuffle(super().forward(features).movedim(3, 1).contiguous(), self.stride)
