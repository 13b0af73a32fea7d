"""The same Swin in other libraries, with every parameter drawn at random."""

import torch

from swinmesh.swin.settings import ModelSettings

NANO = ModelSettings(
    name="nano",
    width=8,
    depths=(2, 2),
    heads=(2, 4),
    patch=2,
    window=4,
    native_size=16,
    drop_path=0,
)
NANO_V2 = NANO.model_copy(update={"name": "v2_nano", "version": 2})


def randomised(model, seed=0):
    """Zero biases and unit norms would hide a tensor that went to the wrong place."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=random)
            if name.endswith("table"):
                parameter.copy_(values)
            elif name.endswith("logit_scale"):
                parameter.copy_(1.5 + 0.7 * values)
            elif parameter.ndim == 1:
                parameter.copy_(0.2 * values + name.endswith("weight"))
            else:
                parameter.copy_(values * parameter[0].numel() ** -0.5)
    return model.eval()


def images(size, batch=2, dtype=torch.float32):
    size = (size, size) if isinstance(size, int) else size
    return torch.randn(batch, 3, *size, generator=torch.Generator().manual_seed(1), dtype=dtype)


def timm_swin(settings, size=None, classes=5, **changes):
    from timm.models.swin_transformer import SwinTransformer
    from timm.models.swin_transformer_v2 import SwinTransformerV2

    if settings.pretrained_window:
        changes["pretrained_window_sizes"] = settings.per_stage(settings.pretrained_window)
    arguments = {
        "img_size": size or settings.native_size,
        "patch_size": settings.patch,
        "num_classes": classes,
        "embed_dim": settings.width,
        "depths": settings.depths,
        "num_heads": settings.heads,
        "window_size": settings.window,
        "mlp_ratio": settings.mlp_ratio,
    }
    return (SwinTransformer if settings.version == 1 else SwinTransformerV2)(**arguments | changes)


def torchvision_swin(settings, size=None, classes=5):
    from torchvision.models import SwinTransformer
    from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

    v2 = {"block": SwinTransformerBlockV2, "downsample_layer": PatchMergingV2}
    return SwinTransformer(
        [settings.patch] * 2,
        settings.width,
        list(settings.depths),
        list(settings.heads),
        [settings.window] * 2,
        mlp_ratio=settings.mlp_ratio,
        num_classes=classes,
        **(v2 if settings.version == 2 else {}),
    )


def hf_swin(settings, size=None, classes=5, **changes):
    import transformers

    kind = "Swin" if settings.version == 1 else "Swinv2"
    if settings.pretrained_window:
        changes["pretrained_window_sizes"] = list(settings.per_stage(settings.pretrained_window))
    config = getattr(transformers, f"{kind}Config")(
        image_size=size or settings.native_size,
        patch_size=settings.patch,
        embed_dim=settings.width,
        depths=list(settings.depths),
        num_heads=list(settings.heads),
        window_size=settings.window,
        num_labels=classes,
        mlp_ratio=settings.mlp_ratio,
        use_absolute_embeddings=settings.absolute_position,
        **changes,
    )
    return getattr(transformers, f"{kind}ForImageClassification")(config)


PEERS = {"timm": timm_swin, "torchvision": torchvision_swin, "hf": hf_swin}


@torch.no_grad()
def logits(model, batch):
    output = model.eval()(batch)
    return getattr(output, "logits", output)


def assert_same_logits(ours, theirs, size):
    batch = images(size)
    torch.testing.assert_close(logits(ours, batch), logits(theirs, batch), atol=1e-4, rtol=0)
