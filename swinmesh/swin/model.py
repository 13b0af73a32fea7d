"""The Swin Transformer (Liu et al., 2021), on tokens that stay in window order.

These modules are the plain form, which defines the function. `fused` computes the same function
faster, for the branches that nobody has edited or hooked.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swinmesh.swin import drop_path, stock
from swinmesh.swin.attention import window_attention
from swinmesh.swin.compiling import call, compile_module
from swinmesh.swin.drop_path import Keep, Kept
from swinmesh.swin.fused import operator
from swinmesh.swin.fused.interface import Form
from swinmesh.swin.gather import add, reorder, restore, take
from swinmesh.swin.geometry import Gather, Size, Windows
from swinmesh.swin.passes import StagePlan, prepare
from swinmesh.swin.recompute import product, recomputed_branch
from swinmesh.swin.settings import ModelSettings, Recompute

MLP_RATIO = 4


@stock.register()
class PatchEmbedding(nn.Module):
    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, patch, patch)
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor, order: Tensor, fused: bool = False) -> Tensor:
        """[B, 3, H, W] -> [B, tokens, C]"""
        if fused:
            return self.norm(operator.project_patches(self.proj, images, order))
        return self.norm(self.proj(images).flatten(2).transpose(1, 2).index_select(1, order))


@stock.register(norm=nn.LayerNorm, qkv=nn.Linear, proj=nn.Linear)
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

    def forward(self, x: Tensor, windows: Windows, recompute: bool) -> Tensor:
        def normalise(x: Tensor) -> Tensor:
            return reorder(self.norm(x), windows.padding)  # [B, slots, C]

        again = recompute and stock.replayable(self.norm, self.qkv)
        qkv = product(self.qkv, normalise, x, recompute=again)  # [B, slots, heads * 3 * d]
        x = window_attention(qkv, self.table, windows, recompute)  # [B, slots, heads * d]
        return self.proj(restore(x, windows.padding))


@stock.register(norm=nn.LayerNorm, fc1=nn.Linear, act=nn.GELU, fc2=nn.Linear)
class Mlp(nn.Module):
    """The MLP branch, with its norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor, recompute: bool) -> Tensor:
        x = _project(self.fc1, self.norm, x, recompute)  # [B, tokens, 4C]
        return _project(self.fc2, self.act, x, recompute)


def _project(linear: nn.Module, cheap: nn.Module, x: Tensor, recompute: bool) -> Tensor:
    """`linear(cheap(x))`"""
    return product(linear, cheap, x, recompute=recompute and stock.replayable(cheap, linear))


def residual(
    branch: nn.Module, x: Tensor, kept: Kept, form: Form, windows: Windows | None = None
) -> Tensor:
    """x + drop_path(branch(x)). Attention sees its tokens in the order of its `windows`."""
    if form.backend is not None:
        return operator.residual(branch, x, kept, form, windows)
    shift, arguments = (None, ()) if windows is None else (windows.shift, (windows,))
    run = partial(recomputed_branch, branch) if form.recompute == "full" else branch
    return add(x, run(take(x, kept, shift), *arguments, form.recompute == "cheap"), kept, shift)


@stock.register()
class Block(nn.Module):
    def __init__(self, width: int, heads: int, window: Size) -> None:
        super().__init__()
        self.attn = Attention(width, heads, window)
        self.mlp = Mlp(width)

    def forward(
        self, x: Tensor, windows: Windows, kept: Sequence[Kept], forms: Sequence[Form]
    ) -> Tensor:
        x = residual(self.attn, x, kept[0], forms[0], windows)
        return residual(self.mlp, x, kept[1], forms[1])


@stock.register(norm=nn.LayerNorm, reduction=nn.Linear)
class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor, neighbours: Gather, recompute: bool) -> Tensor:
        """[B, tokens, C] -> [B, tokens / 4, 2C]"""
        x = reorder(x, neighbours).unflatten(1, (-1, 4)).flatten(2)
        return _project(self.reduction, self.norm, x, recompute)


@stock.register()
class Stage(nn.Module):
    def __init__(self, blocks: list[Block], merge: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.merge = merge

    def forward(self, x: Tensor, plan: StagePlan) -> Tensor:
        blocks, merge = plan.route(self, x)
        for block, arguments in zip(self.blocks, blocks, strict=True):
            x = call(block, x, *arguments, eager=arguments.fused)
        if self.merge is None or plan.where.merge is None:
            return x
        if merge.backend is not None:
            return operator.merge(self.merge, x, plan.where.merge, merge)
        return call(self.merge, x, plan.where.merge, merge.recompute != "none")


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

    def forward(self, images: Tensor, keep: Keep | None = None) -> Tensor:
        """[B, 3, H, W] -> [B, classes]

        `keep` holds, on the host, one boolean mask over the batch for each of `drop_rates`.
        Without it, a model in training mode draws them from torch's global generator.
        """
        plan = prepare(self, images, keep, torch.compiler.is_compiling() or torch.jit.is_tracing())
        if torch.jit.is_tracing():
            # A trace holds the indices of one size. This makes it refuse images of another.
            images = images.expand(-1, 3, *map(int, images.shape[2:]))
        x = call(self.embed, images, *plan.embedding)
        for stage, stage_plan in zip(self.stages, plan.stages, strict=True):
            x = stage(x, stage_plan)
        return self.head(self.norm(x).mean(1))

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def no_weight_decay(self) -> set[str]:
        """The parameters that the recipe does not decay: 1-D ones and the bias tables."""
        named = self.named_parameters()
        return {name for name, weight in named if weight.ndim <= 1 or name.endswith(".table")}

    def compile_blocks(self) -> None:
        """Compile piece by piece, when a piece first runs in the plain form.

        A stage's blocks share one graph, whatever drop path keeps.
        """
        for module in self.modules():
            if isinstance(module, PatchEmbedding | Block | PatchMerging):
                compile_module(module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release lacks the keys that came later.
        super().__setstate__(state | {"settings": ModelSettings(**vars(state["settings"]))})
