"""Building a model and drawing its initial weights."""

import math

import numpy as np
import torch

from swinmesh.runtime.randomness import generator
from swinmesh.swin.features import Indices
from swinmesh.swin.model import Backbone, Swin
from swinmesh.swin.settings import ModelSettings, Recompute, Size, as_size
from swinmesh.swin.v2 import FIRST_SCALE


def build_model(
    settings: ModelSettings,
    num_classes: int,
    size: Size | None = None,
    recompute: Recompute = "cheap",
    *,
    seed: int | None = None,
    features_only: bool = False,
    out_indices: Indices = None,
    initialised: bool = True,
) -> Swin:
    """A fresh stock Swin. The caller applies `model.weights` and `model.modify`.

    Unless it is `initialised`, the caller must overwrite every weight.
    """
    settings = settings.model_copy(update={"weights": None, "modify": None})
    size = size or as_size(settings.native_size)
    device = torch.get_default_device()
    with torch.device("meta"):
        if features_only:
            model: Swin = Backbone(settings, size, out_indices, recompute)
        else:
            model = Swin(settings, size, num_classes, recompute)
    if device.type != "meta":
        # `to_empty` would import SymPy, for the sake of the meta tensors.
        state = {k: torch.empty(t.shape, dtype=t.dtype) for k, t in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        if initialised:
            _initialise(model, seed)
    return model


@torch.no_grad()
def _initialise(model: Swin, seed: int) -> None:
    """The official distributions, drawn on the host and keyed by each tensor's name."""
    for name, parameter in model.named_parameters():
        random = generator(seed, f"initial {name}")
        if name.startswith(("embed.proj.", "decoder.")):
            bound = model.get_parameter(f"{name.rpartition('.')[0]}.weight")[0].numel() ** -0.5
            values = random.uniform(-bound, bound, parameter.shape).astype(np.float32)
            parameter.copy_(torch.from_numpy(values))
        elif name.endswith(("bias", "attn.post_norm.weight", "mlp.post_norm.weight")):
            parameter.zero_()  # V2's blocks start as the identity.
        elif name.endswith("logit_scale"):
            parameter.fill_(math.log(FIRST_SCALE))
        elif name.endswith("norm.weight"):
            parameter.fill_(1)
        else:
            # The official trunc_normal_ cuts at +-2, which is 100 standard deviations: no effect.
            values = random.standard_normal(parameter.shape, dtype=np.float32) * np.float32(0.02)
            parameter.copy_(torch.from_numpy(values))
