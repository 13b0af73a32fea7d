"""The Swin Transformer, V1 and V2, on tokens in raster order.

These modules are the plain form, which defines the function. `fused` computes the same function
faster, for the branches that nobody has edited or hooked.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.runtime.errors import UserError
from swinmesh.swin import autocast, drop_path, features, stock, v1, v2
from swinmesh.swin.calls import call, call_branch, compile_module
from swinmesh.swin.decoder import PixelDecoder
from swinmesh.swin.drop_path import Keep, Kept, add, take
from swinmesh.swin.features import AttentionWeights, Indices
from swinmesh.swin.fused import operator
from swinmesh.swin.fused.interface import Form
from swinmesh.swin.geometry import Size, Windows
from swinmesh.swin.passes import StagePlan, prepare
from swinmesh.swin.settings import ModelSettings, Recompute, Resolution, check_classes
from swinmesh.swin.split import Halo, Split, Splitter, whole

UNITS = "output_units"

autocast.widen_layer_norms()


def resize_grid(values: Tensor, grid: Size) -> Tensor:
    """[H, W, C] -> [*grid, C], bicubically, as the official repo resizes pretrained weights."""
    planes = values.permute(2, 0, 1)[None].to(torch.promote_types(values.dtype, torch.float32))
    return F.interpolate(planes, grid, mode="bicubic")[0].permute(1, 2, 0)


@stock.register()
class PatchEmbedding(nn.Module):
    def __init__(self, settings: ModelSettings, grid: Size) -> None:
        super().__init__()
        self.proj = nn.Conv2d(settings.in_chans, settings.width, settings.patch, settings.patch)
        self.norm = nn.LayerNorm(settings.width)
        if settings.absolute_position:
            self.position = nn.Parameter(torch.empty(*grid, settings.width))
        if settings.decoder:
            self.mask_token = nn.Parameter(torch.empty(settings.width))

    def forward(
        self,
        images: Tensor,
        grid: Size,
        fused: bool = False,
        rows: tuple[int, int] | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """[B, bands, H, W] -> [B, tokens, C]. The pixels may be only some `rows` of `grid`.

        The mask token takes the place of the patches that are `hidden`: [B, rows, columns]
        """
        if fused:
            x = self.norm(operator.project_patches(self.proj, images))
        else:
            x = self.norm(self.proj(images).flatten(2).transpose(1, 2).contiguous())
        if hidden is not None:
            x = torch.where(hidden.flatten(1)[..., None] != 0, self.mask_token.to(x.dtype), x)
        if (position := getattr(self, "position", None)) is None:
            return x
        if position.shape[:2] != grid:
            position = resize_grid(position, grid)
        if rows:
            position = position[rows[0] : rows[1]]
        return x + position.flatten(0, 1).to(x.dtype)


def residual(
    branch: nn.Module, x: Tensor, kept: Kept, form: Form, windows: Windows | Halo | None = None
) -> Tensor:
    """x + drop_path(branch(x))"""
    if isinstance(windows, Halo):
        shared = Form(form.backend, form.recompute)  # The parts are views of one stream.
        return windows.attend(lambda part, own: residual(branch, part, kept, shared, own), x)
    if form.backend is not None:
        return operator.residual(branch, x, kept, form, windows)
    return add(x, call_branch(branch, take(x, kept), windows, form.recompute), kept)


@stock.register()
class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, window: Size, hidden: int | None = None, version: int = 1
    ) -> None:
        super().__init__()
        self.attn = (
            v1.Attention(width, heads, window) if version == 1 else v2.Attention(width, heads)
        )
        self.mlp = v1.Mlp(width, hidden) if version == 1 else v2.Mlp(width, hidden)

    def forward(
        self, x: Tensor, windows: Windows | Halo, kept: Sequence[Kept], forms: Sequence[Form]
    ) -> Tensor:
        x = residual(self.attn, x, kept[0], forms[0], windows)
        return residual(self.mlp, x, kept[1], forms[1])


@stock.register()
class Stage(nn.Module):
    def __init__(self, blocks: list[Block], merge: nn.Module | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.merge = merge

    def forward(self, x: Tensor, plan: StagePlan) -> Tensor:
        blocks, merge = plan.route(self, x)
        for block, arguments in zip(self.blocks, blocks, strict=True):
            x = call(block, x, *arguments, eager=arguments.eager)
        if plan.maps is not None:
            plan.maps.append(plan.split.to_map(plan.number, x))
        if self.merge is None or plan.where.merge is None:
            return x
        x = plan.split.before_merge(plan.number, x)
        if merge.backend is not None:
            return operator.merge(self.merge, x, plan.where.merge, merge)
        return call(self.merge, x, plan.where.merge, merge.recompute != "none")


def _stage(settings: ModelSettings, index: int, window: Size) -> Stage:
    width, heads, version = settings.width << index, settings.heads[index], settings.version
    hidden, merge = settings.hidden(index), v1.PatchMerging if version == 1 else v2.PatchMerging
    blocks = [Block(width, heads, window, hidden, version) for _ in range(settings.depths[index])]
    return Stage(blocks, merge(width) if index + 1 < len(settings.depths) else None)


class Swin(nn.Module):
    """Build one with `create_model`, which also initialises it."""

    splitter: Splitter = staticmethod(whole)
    """Decides how each pass's activations are sharded. `ParallelModel` replaces it on a mesh."""
    reduced: Resolution | None = None
    """Set during a curriculum's small phases. Their windows read the centre of each bias table."""
    output_units: Tensor | None
    """[2, classes] For regression: the head gives standardised values, and these are their mean
    and deviation. So the model's outputs are in the data's units, and not rounded to 16 bits."""
    loaded_from: Any = None
    """The description of the weights that were loaded last, for a run that starts from them."""

    def __init__(
        self, settings: ModelSettings, image_size: Size, num_classes: int, recompute: Recompute
    ) -> None:
        super().__init__()
        self.settings = settings
        self.image_size = image_size
        self.num_classes = num_classes
        self.recompute = recompute
        self.drop_rates = drop_path.branch_rates(settings.drop_path, sum(settings.depths))
        self.windows = settings.windows(image_size)

        self.embed = PatchEmbedding(settings, settings.grids(image_size)[0])
        self.stages = nn.ModuleList(_stage(settings, *each) for each in enumerate(self.windows))
        self.norm: Any = nn.LayerNorm(self.num_features)
        self.head: Any = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        if settings.decoder and num_classes:
            raise UserError("model.decoder takes the classifier's place, so it has no classes.")
        if settings.decoder:
            self.decoder = PixelDecoder(self.num_features, settings.in_chans, settings.stride)
        self.register_buffer(UNITS, None)
        self.register_load_state_dict_pre_hook(_take_units)

    def forward(
        self, images: Tensor, keep: Keep | None = None, hidden: Tensor | None = None
    ) -> Tensor:
        """[B, bands, H, W] -> [B, classes], or with a decoder, the pixels of the whole patches.

        `keep` holds, on the host, one boolean mask over the batch for each of `drop_rates`.
        Without it, a model in training mode draws them from torch's global generator.

        `hidden` is [B, H / patch, W / patch], and true for the patches that a decoder must guess.
        """
        x, _, split = self._run(images, keep, hidden=hidden)
        if not self.settings.decoder:
            return self._in_units(split.classify(self.head, self.norm(x)))
        pixels = self.decoder(split.to_map(len(self.stages) - 1, self.norm(x)))
        height, width = (side * self.settings.patch for side in split.grid)
        if pixels.shape[2:] == (height, width):
            return pixels
        return pixels[..., :height, :width].clone()  # FSDP warns about a view.

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For one image of the present resolution, with a stock head."""
        (size, settings), patch = self.resolution, self.settings.patch
        pixels = settings.in_chans, *(side // patch * patch for side in size)
        return pixels if settings.decoder else (self.num_classes,)

    def _in_units(self, outputs: Tensor) -> Tensor:
        units = self.output_units
        return outputs if units is None else outputs * units[1] + units[0]

    def set_units(self, units: Tensor | Sequence[Sequence[float]] | None) -> None:
        if units is not None:
            units = torch.as_tensor(units, dtype=torch.float64).to(
                next(self.parameters()), copy=True
            )
        self.output_units = units

    def _run(
        self,
        images: Tensor,
        keep: Keep | None,
        maps: Sequence[int] = (),
        stages: int | None = None,
        hidden: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor], Split]:
        """The output of the first `stages` stages, and the [B, H, W, C] maps of those in `maps`."""
        plan = prepare(self, images, keep)
        if torch.jit.is_tracing():
            # A trace holds the indices of one size. This makes it refuse images of another.
            images = images.expand(-1, *map(int, images.shape[1:]))
        arguments = plan.embedding
        if hidden is not None:
            self._check_mask(hidden, (len(images), *plan.split.grid))
            arguments = *(*arguments, False)[:2], plan.split.rows, plan.split.patches(hidden)
        x = call(self.embed, plan.split.pixels(images), *arguments)
        found: dict[int, list[Tensor]] = {index: [] for index in maps}
        for index, stage_plan in enumerate(plan.stages[:stages]):
            x = plan.split.enter(index, x)
            x = self.stages[index](x, stage_plan._replace(maps=found.get(index)))
        return x, [found[index][0] for index in maps], plan.split

    def _check_mask(self, hidden: Tensor, shape: tuple[int, ...]) -> None:
        if not hasattr(self.embed, "mask_token"):
            raise UserError(
                'Hiding patches needs a model with decoder="pixels" and the stock patch embedding.'
            )
        if hidden.shape != shape:
            raise UserError(
                f"hidden has the shape {list(hidden.shape)}, and these images have {list(shape)} "
                "patches."
            )

    def forward_features(self, images: Tensor, keep: Keep | None = None) -> Tensor:
        """[B, bands, H, W] -> [B, H / 32, W / 32, C], after the last norm."""
        x, _, split = self._run(images, keep)
        return split.to_map(len(self.stages) - 1, self.norm(x))

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """[B, H, W, C] -> [B, classes], or with `pre_logits` the pooled [B, C]."""
        pooled = features.flatten(1, -2).mean(1)
        return pooled if pre_logits else self._in_units(self.head(pooled))

    def forward_intermediates(
        self,
        images: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        keep: Keep | None = None,
    ) -> Any:
        """`forward_features`, and a list of the stages' outputs before their merges, as in timm.

        `indices` are stages, or a count of the last ones. `norm` applies the last norm to the last
        stage's map. `intermediates_only` gives the list alone, and always stops early.
        """
        last = len(self.stages) - 1
        wanted = sorted(set(features.stage_indices(indices, last + 1)))
        normed = norm and wanted[-1] == last
        stages = wanted[-1] + 1 if intermediates_only else None
        x, maps, split = self._run(images, keep, wanted[:-1] if normed else wanted, stages)
        if normed or not intermediates_only:
            x = split.to_map(last, self.norm(x))
        maps = features.in_format([*maps, x] if normed else maps, output_fmt)
        return maps if intermediates_only else (x, maps)

    def attention_weights(self, images: Tensor) -> list[AttentionWeights]:
        """Each block's attention weights, in a pass that drops no path."""
        if getattr(self.splitter, "needs_ranks", False):
            raise UserError("attention_weights needs the whole model on one rank: parallel.tp=1.")
        keep = drop_path.Planned([Kept()] * len(self.drop_rates))
        return features.record_attention(self.blocks(), lambda: self._run(images, keep))

    @property
    def resolution(self) -> Resolution:
        return self.reduced or Resolution(self.image_size, self.settings)

    @property
    def num_features(self) -> int:
        return self.settings.width << (len(self.settings.depths) - 1)

    @property
    def feature_info(self) -> Any:
        return features.describe(self.settings)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Start a new head. With 0 classes, the model gives its pooled features."""
        if global_pool not in (None, "avg"):
            raise UserError("The head always averages. For the map itself, call forward_features.")
        check_classes(num_classes)
        if self.settings.decoder:
            self.settings = self.settings.model_copy(update={"decoder": None})
            del self.decoder, self.embed.mask_token
        self.num_classes, self.head, self.output_units = num_classes, nn.Identity(), None
        if num_classes:
            self.head = nn.Linear(self.num_features, num_classes).to(next(self.parameters()))
            nn.init.normal_(self.head.weight, std=0.02)
            nn.init.zeros_(self.head.bias)

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def no_weight_decay(self) -> set[str]:
        """The parameters that the recipe does not decay: 1-D ones, positions and V2's scales.

        The published pre-training with a decoder does decay attention's biases and scales.
        """

        def is_of_attention(name: str) -> bool:
            return name.endswith((".table", ".logit_scale")) or ".attn.cpb." in name

        return {
            name
            for name, weight in self.named_parameters()
            if weight.ndim <= 1
            or name.endswith("embed.position")
            or (is_of_attention(name) and not self.settings.decoder)
        }

    def compile_blocks(self) -> None:
        """Compile piece by piece, when a piece first runs in the plain form.

        A stage's blocks share one graph, whatever drop path keeps.
        """
        for module in self.modules():
            if isinstance(module, PatchEmbedding | Block | v1.PatchMerging | v2.PatchMerging):
                compile_module(module)


def _take_units(swin: Swin, state: dict[str, Any], prefix: str, *_: object) -> None:
    """The units belong to the head: one that is loaded brings its own, or has none."""
    if any(f"{prefix}head.{name}" in state for name in swin.head.state_dict()):
        swin.set_units(state.get(prefix + UNITS))


class Backbone(Swin):
    """A Swin that gives feature maps. It keeps no layer that they do not need."""

    def __init__(
        self, settings: ModelSettings, image_size: Size, out_indices: Indices, recompute: Recompute
    ) -> None:
        super().__init__(settings, image_size, 0, recompute)
        self.out_indices = tuple(sorted(set(features.stage_indices(out_indices, len(self.stages)))))
        del self.stages[self.out_indices[-1] + 1 :]
        stages: Any = self.stages
        stages[-1].merge, self.norm = None, nn.Identity()

    def forward(self, images: Tensor, keep: Keep | None = None) -> list[Tensor]:  # type: ignore[override]
        """[B, bands, H, W] -> one [B, C, H, W] for each of `out_indices`"""
        return features.in_format(self._run(images, keep, self.out_indices)[1], "NCHW")

    @property
    def feature_info(self) -> Any:
        """timm's `FeatureInfo`, with `channels()` and `reduction()`."""
        from timm.models import FeatureInfo

        return FeatureInfo(features.describe(self.settings), self.out_indices)
