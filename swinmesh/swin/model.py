"""The Swin Transformer (Liu et al., 2021), on tokens that stay in window order."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from swinmesh.errors import UserError
from swinmesh.swin import drop_path, geometry
from swinmesh.swin.attention import resolve, window_attention
from swinmesh.swin.drop_path import Kept
from swinmesh.swin.gather import fork, join, reorder, select
from swinmesh.swin.geometry import Gather, Geometry, Size, StageGeometry, Windows
from swinmesh.swin.recompute import project, recomputed
from swinmesh.swin.settings import ModelSettings, Recompute

MLP_RATIO = 4


def _compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def _run(module: nn.Module, x: Tensor, *arguments: Any) -> Tensor:
    """Call `module`. If it is compiled, one inference graph serves every batch size from 2 up."""
    if _compiled(module) and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        x = x.detach()
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return module(x, *arguments)


class PatchEmbedding(nn.Module):
    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, patch, patch)
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor, order: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, tokens, C]"""
        patch = self.proj.kernel_size[0]
        rows, columns = images.shape[2] // patch, images.shape[3] // patch
        pixels = images[:, :, : rows * patch, : columns * patch]
        pixels = pixels.reshape(-1, 3, rows, patch, columns, patch).permute(0, 2, 4, 1, 3, 5)
        # Ordering the pixels, which need no gradient, is cheaper than ordering the tokens.
        patches = select(pixels.reshape(-1, rows * columns, 3 * patch * patch), None, order)
        return self.norm(F.linear(patches, self.proj.weight.flatten(1), self.proj.bias))


class Attention(nn.Module):
    """The attention branch, with its norm.

    The rows of `qkv` run head by head, as (head, q|k|v, channel), so that any run of whole heads is
    a smaller branch of the same form. That is what tensor parallel hands to a rank.
    """

    def __init__(self, width: int, heads: int, window: Size) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.table = nn.Parameter(torch.empty((2 * window[0] - 1) * (2 * window[1] - 1), heads))
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, windows: Windows, redo: bool) -> Tensor:
        qkv = project(self.qkv, self.norm, x, redo)  # [B, tokens, heads * 3 * d]
        if windows.padding is not None:
            # Padding is zero after the norm, so its q, k and v are the bias.
            qkv = reorder(qkv, windows.padding, self.qkv.bias)
        x = window_attention(qkv, self.table, windows, redo)  # [B, slots, heads * d]
        if windows.padding is not None:
            x = select(x, None, windows.padding.inverse)
        return self.proj(x)


class Mlp(nn.Module):
    """The MLP branch, with its norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor, redo: bool) -> Tensor:
        x = project(self.fc1, self.norm, x, redo)
        if self._may_overwrite():
            # In place, the widest tensor of the network exists once instead of twice.
            return self.fc2(torch.ops.aten.gelu_(x, approximate=self.act.approximate))
        return project(self.fc2, self.act, x, redo)

    def _may_overwrite(self) -> bool:
        """Whether nothing else needs the output of `fc1`: no backward, no tracer and no hook."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        watched = self.fc1._forward_hooks or self.act._forward_pre_hooks or self.act._forward_hooks
        return type(self.act) is nn.GELU and not watched


class Block(nn.Module):
    def __init__(self, width: int, heads: int, window: Size) -> None:
        super().__init__()
        self.attn = Attention(width, heads, window)
        self.mlp = Mlp(width)

    def forward(self, x: Tensor, windows: Windows, kept: Sequence[Kept], recompute: str) -> Tensor:
        if recompute == "full":
            return recomputed(self.branches, x, windows, kept, False)
        return self.branches(x, windows, kept, recompute == "cheap")

    def branches(self, x: Tensor, windows: Windows, kept: Sequence[Kept], redo: bool) -> Tensor:
        x, inner = fork(x, kept[0], windows.shift)
        x = join(x, self.attn(inner, windows, redo), kept[0], windows.shift)
        x, inner = fork(x, kept[1], None)
        return join(x, self.mlp(inner, redo), kept[1], None)


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor, neighbours: Gather, redo: bool) -> Tensor:
        """[B, tokens, C] -> [B, tokens / 4, 2C]"""
        x = reorder(x, neighbours)
        x = x.view(x.shape[0], x.shape[1] // 4, 4 * x.shape[2])
        return project(self.reduction, self.norm, x, redo)


class Stage(nn.Module):
    def __init__(self, blocks: list[Block], merge: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.merge = merge

    def forward(self, x: Tensor, where: StageGeometry, kept: list[Kept], recompute: str) -> Tensor:
        for branch in kept:
            if branch.scale is not None and len(branch.scale) != len(x):
                raise UserError(
                    f"keep has a mask of {len(branch.scale)} samples for a batch of {len(x)}."
                )
        for index, block in enumerate(self.blocks):
            windows = where.shifted if index % 2 else where.plain
            x = _run(block, x, windows, kept[2 * index : 2 * index + 2], recompute)
        return x if self.merge is None else _run(self.merge, x, where.merge, recompute != "none")


class Swin(nn.Module):
    """Build one with `create_model`, which also initialises it."""

    def __init__(
        self, settings: ModelSettings, image_size: Size, num_classes: int, recompute: Recompute
    ) -> None:
        super().__init__()
        self.settings = settings
        self.image_size = image_size
        self.num_classes = num_classes
        self.recompute = recompute
        self.drop_rates = drop_path.branch_rates(settings.drop_path, sum(settings.depths))
        # A stage that is smaller than the window shrinks the window, and its bias table with it.
        self.windows = tuple(
            (min(height, settings.window), min(width, settings.window))
            for height, width in settings.grids(image_size)
        )

        self.embed = PatchEmbedding(settings.patch, settings.width)
        self.stages = nn.ModuleList()
        for index, (depth, heads) in enumerate(zip(settings.depths, settings.heads, strict=True)):
            width, window = settings.width << index, self.windows[index]
            blocks = [Block(width, heads, window) for _ in range(depth)]
            last = index == len(settings.depths) - 1
            self.stages.append(Stage(blocks, None if last else PatchMerging(width)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor, keep: Sequence[ArrayLike] | None = None) -> Tensor:
        """[B, 3, H, W] -> [B, classes]

        `keep` holds, on the host, one boolean mask over the batch for each of `drop_rates`.
        Without it, a model in training mode draws them from torch's global generator.
        """
        where, kept = self._prepare(images, keep)
        recompute = self.recompute if self.training and torch.is_grad_enabled() else "none"
        x = _run(self.embed, images, where.patches)
        for stage, place, masks in zip(self.stages, where.stages, kept, strict=True):
            x = stage(x, place, masks, recompute)
        return self.head(self.norm(x).mean(1))

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def no_weight_decay(self) -> set[str]:
        """The parameters that the recipe does not decay: 1-D ones and the bias tables."""
        named = self.named_parameters()
        return {name for name, weight in named if weight.ndim == 1 or name.endswith(".table")}

    def compile_blocks(self) -> None:
        """Compile piece by piece. A stage's blocks share one graph, whatever drop path keeps."""
        config: Any = torch._dynamo.config
        # All blocks run one function, whose graphs count against one limit.
        config.recompile_limit = max(config.recompile_limit, 64)
        for module in self.modules():
            if isinstance(module, PatchEmbedding | Block | PatchMerging):
                # Every index is our own, so the kernels need not check its range.
                module.compile(dynamic=False, options={"assert_indirect_indexing": False})

    @torch.compiler.disable
    def _prepare(
        self, images: Tensor, keep: Sequence[ArrayLike] | None
    ) -> tuple[Geometry, list[list[Kept]]]:
        """All the host's work for one pass: the geometry, and each stage's kept samples."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise UserError(
                "The model takes normalised float images shaped [batch, 3, height, width], "
                f"not {images.dtype} of shape {list(images.shape)}."
            )
        grids = tuple(self.settings.grids((images.shape[2], images.shape[3])))
        # A tracer's stand-in tensors must not get into the cache.
        locate = geometry.cached if type(images) is Tensor else geometry.build
        rates = self.drop_rates
        if keep is None and self.training and rates.any():
            draws = torch.rand(len(rates), len(images), dtype=torch.float64, device="cpu")
            keep = list(np.greater_equal(draws.numpy(), rates[:, None]))
        compiled = _compiled(self.embed)
        if keep is None:
            kept = iter([Kept()] * len(rates))
        else:
            skip = self.settings.drop_mode == "skip"
            kept = iter(drop_path.plan(keep, rates, images, skip=skip, compiled=compiled))
        by_stage = [list(islice(kept, 2 * depth)) for depth in self.settings.depths]
        backend = resolve(self.settings.attention, images.device)
        return locate(grids, self.windows, images.device, backend, compiled), by_stage
