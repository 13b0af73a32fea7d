"""What is particular to weights from SimMIM pre-training: their tensors, and a change of window."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from swinmesh.swin.geometry import Size

NAMES = TOKEN, WEIGHT, BIAS = "embed.mask_token", "decoder.weight", "decoder.bias"


def part_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Our name for the mask token and each tensor of the decoder, by the source's; else {}.

    They may be ours, transformers' or the official repo's, under any prefix.
    """
    if tensors.keys() >= set(NAMES):
        return {name: name for name in NAMES}
    endings = "mask_token", "decoder.0.weight", "decoder.0.bias"
    found = [[name for name in tensors if f".{name}".endswith(f".{end}")] for end in endings]
    if any(len(names) != 1 for names in found) or tensors[found[1][0]].shape[2:] != (1, 1):
        return {}
    return {name: ours for (name,), ours in zip(found, NAMES, strict=True)}


def as_ours(name: str, tensor: Tensor) -> Tensor:
    """The others keep the token as a batch of sequences, and the decoder as a convolution."""
    return tensor.flatten(1 if name == WEIGHT else 0)


def fits(decoder: Mapping[str, Tensor], model: nn.Module) -> bool:
    """Whether a source has a mask token and a decoder of the model's shapes."""
    return all(n in decoder and decoder[n].shape == model.get_parameter(n).shape for n in NAMES)


def for_transformers(tensors: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    return {
        f"{'swin' if version == 1 else 'swinv2'}.embeddings.mask_token": tensors[TOKEN][None, None],
        "decoder.0.weight": tensors[WEIGHT][..., None, None],
        "decoder.0.bias": tensors[BIAS],
    }


def resize_table(table: Tensor, old: Size, new: Size) -> Tensor:
    """[offsets, heads] Near offsets keep their biases, and far ones are spread geometrically."""
    from scipy.interpolate import make_interp_spline

    grid = table.double().reshape(2 * old[0] - 1, 2 * old[1] - 1, -1).numpy(force=True)
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        if before == 1:
            grid = grid.repeat(2 * after - 1, axis)
        elif before != after:
            places = _places(before - 1, after - 1)
            spline = make_interp_spline(places, grid, k=min(3, len(places) - 1), axis=axis)
            grid = spline(np.arange(1 - after, after).clip(places[0], places[-1]))
    return torch.from_numpy(grid).flatten(0, 1)


def _places(count: int, reach: int) -> np.ndarray:
    """0, +-1, +-(1 + q), ..., with the published search for the q that makes the last `reach`."""
    low, high = 1.01, 1.5
    while high - low > 1e-6:
        q = (low + high) / 2
        right = np.cumsum(q ** np.arange(count))
        low, high = (low, q) if right[-1] > reach else (q, high)
    return np.concatenate([-right[::-1], [0], right])
