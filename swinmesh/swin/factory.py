"""Building a model and drawing its initial weights."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, get_args

import numpy as np
import torch

from swinmesh.errors import UserError
from swinmesh.randomness import generator
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import ModelSettings, Recompute, checked, named


def create_model(
    name: str | ModelSettings,
    num_classes: int = 1000,
    image_size: int | Sequence[int] | None = None,
    drop_path: float | None = None,
    recompute: Recompute = "cheap",
    compile: bool = False,
    *,
    seed: int | None = None,
    **changes: Any,
) -> Swin:
    """A freshly initialised Swin: micro, tiny, small, base or large.

    `image_size` is a number or (height, width). It and `drop_path` default to the size's own.
    `changes` are other keys of `model`, such as `window=12`. Without a `seed`, the weights follow
    `torch.manual_seed`.
    """
    if drop_path is not None:
        changes["drop_path"] = drop_path
    if changes.get("weights"):
        raise UserError("create_model takes no weights; call load_weights(model, source) after it.")
    if changes.get("modify"):
        raise UserError("create_model takes no modify; call your function on the model after it.")
    if isinstance(name, str):
        settings = named(name, **changes)
    else:
        settings = checked(name.model_dump(exclude={"modify"}) | changes)
    if image_size is None:
        image_size = settings.native_size
    size = tuple(image_size) if isinstance(image_size, Iterable) else (image_size, image_size)
    if len(size) != 2 or not all(isinstance(side, Integral) for side in size):
        raise UserError(f"image_size is a number or (height, width), not {image_size!r}.")
    if not isinstance(num_classes, Integral) or num_classes < 1:
        raise UserError(f"num_classes must be 1 or more, not {num_classes!r}.")
    if recompute not in get_args(Recompute):
        raise UserError(f"recompute is none, cheap or full, not {recompute!r}.")

    device = torch.get_default_device()
    with torch.device("meta"):
        model = Swin(settings, (size[0], size[1]), num_classes, recompute)
    if device.type != "meta":
        model.to_empty(device=device)
        _initialise(model, int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
    if compile:
        model.compile_blocks()
    return model


@torch.no_grad()
def _initialise(model: Swin, seed: int) -> None:
    """The official distributions, drawn on the host and keyed by each tensor's name."""
    for name, parameter in model.named_parameters():
        random = generator(seed, f"initial {name}")
        if name.startswith("embed.proj."):
            bound = model.embed.proj.weight[0].numel() ** -0.5
            values = random.uniform(-bound, bound, parameter.shape).astype(np.float32)
            parameter.copy_(torch.from_numpy(values))
        elif name.endswith(".bias"):
            parameter.zero_()
        elif name.endswith("norm.weight"):
            parameter.fill_(1)
        else:
            # The official cut at the absolute values +-2 lies 100 deviations out: nothing is cut.
            values = random.standard_normal(parameter.shape, dtype=np.float32) * np.float32(0.02)
            parameter.copy_(torch.from_numpy(values))
