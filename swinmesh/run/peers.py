"""Our model's equivalent in timm and in torchvision, freshly initialised."""

from typing import Any

from torch import nn

from swinmesh.runtime.errors import UserError
from swinmesh.swin.settings import ModelSettings, Size
from swinmesh.swin.weights import fidelity


def check(library: str, settings: ModelSettings) -> None:
    if option := fidelity.lacks(library, settings):
        raise UserError(f"{library} does not have {option}, so there is nothing to compare with.")


def in_timm(settings: ModelSettings, size: Size, classes: int) -> Any:
    from timm.models.swin_transformer import SwinTransformer
    from timm.models.swin_transformer_v2 import SwinTransformerV2

    check("timm", settings)
    # As pairs, because timm takes two numbers for one window's height and width.
    windows = settings.window
    arguments: dict[str, Any] = {
        "img_size": size,
        "in_chans": settings.in_chans,
        "patch_size": settings.patch,
        "num_classes": classes,
        "embed_dim": settings.width,
        "depths": settings.depths,
        "num_heads": settings.heads,
        "window_size": windows if isinstance(windows, int) else [(side, side) for side in windows],
        "mlp_ratio": settings.mlp_ratio,
        "drop_path_rate": settings.drop_path,
    }
    if settings.version == 1:
        return SwinTransformer(**arguments)
    pretrained = settings.per_stage(settings.pretrained_window or 0)
    return SwinTransformerV2(**arguments, pretrained_window_sizes=pretrained)


def in_torchvision(settings: ModelSettings, classes: int) -> nn.Module:
    from torchvision.models import swin_transformer as theirs

    check("torchvision", settings)
    if sum(settings.depths) == 1:
        raise UserError("torchvision builds no Swin of one block. Raise model.depths.")
    v2 = {"block": theirs.SwinTransformerBlockV2, "downsample_layer": theirs.PatchMergingV2}
    return theirs.SwinTransformer(
        patch_size=[settings.patch] * 2,
        window_size=[settings.per_stage(settings.window)[0]] * 2,
        embed_dim=settings.width,
        depths=list(settings.depths),
        num_heads=list(settings.heads),
        mlp_ratio=settings.mlp_ratio,
        num_classes=classes,
        stochastic_depth_prob=settings.drop_path,
        **(v2 if settings.version == 2 else {}),
    )
