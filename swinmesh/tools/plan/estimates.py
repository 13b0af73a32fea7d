"""Formulas for a layout's memory and time on GPUs, quick enough to compare thousands of layouts."""

from collections.abc import Iterator
from typing import NamedTuple

from swinmesh.parallel.layout import Counts, Layout, bands
from swinmesh.swin.attention import LARGEST_AREA
from swinmesh.swin.costs import TRAINING_FLOPS, block_multiply_adds, padded_tokens
from swinmesh.swin.fused.tuning.cases import LARGEST_REFERENCE
from swinmesh.swin.settings import ModelSettings, Recompute, Size

CUDA_BYTES = 2**30
"""Memory reserved for the CUDA context, the libraries' workspaces and NCCL's buffers."""
MARGIN = 1.2
"""A factor for the allocator's fragmentation."""

# Only the order of the layouts depends on these, which are round figures for a recent cluster.
FLOPS, LINK, NETWORK, HOST_RANKS = 150e12, 150e9, 25e9, 8
SECONDS_A_BLOCK = 0.5e-3
"""The host's time for one block in one pass. FSDP doubles it."""
RECOMPUTED = {"none": 1.0, "cheap": 1.04, "full": 1.2}


class Parameters(NamedTuple):
    """Numbers of parameters."""

    by_head: tuple[int, ...]
    """For each stage, the parameters that the `heads` mode shards."""
    total: int
    largest_block: int
    outside_blocks: int
    training: float
    """The share that is not frozen."""


class Workload(NamedTuple):
    model: ModelSettings
    size: Size
    classes: int
    parameters: Parameters
    slots: float
    """Elements of optimizer and EMA state for each trainable weight."""
    full: int
    """Bytes of a weight."""
    half: int
    """Bytes of a matmul's input element, under autocast."""


class Cost(NamedTuple):
    """The cost of one step on one rank."""

    seconds: float
    dp_bytes: float
    tp_bytes: float
    work: float
    """Its FLOPs, relative to an even split without recomputation."""
    passes: int


class _Stage(NamedTuple):
    """One rank's part of a stage in one pass."""

    mode: str
    tokens: int
    """Tokens of one image on this rank, with window padding."""
    images: int
    width: int
    inner: float
    """The fraction of the attention heads and MLP hidden units on this rank."""
    depth: int
    area: int
    heads: int
    halo: int
    """Tokens of one image that a shifted block sends to the neighbouring rank."""
    multiply_adds: int
    """Of one token in one whole block."""

    @property
    def values(self) -> int:
        return self.images * self.tokens * self.width

    @property
    def flops(self) -> float:
        tokens = self.depth * self.images * self.tokens
        return TRAINING_FLOPS * tokens * self.inner * self.multiply_adds


def _stages(work: Workload, layout: Layout, counts: Counts) -> Iterator[_Stage]:
    model = work.model
    every = zip(layout.stages, model.grids(work.size), model.windows(work.size), strict=True)
    for index, (mode, (rows, columns), window) in enumerate(every):
        own = len(bands(rows, window[0], layout.tp)[0]) if mode == "windows" else rows
        width = model.width << index
        yield _Stage(
            mode,
            padded_tokens((own, columns), window),
            images=max(counts) if mode == "batch" else sum(counts),
            width=width,
            inner=1 / layout.tp if mode == "heads" else 1,
            depth=model.depths[index],
            area=window[0] * window[1],
            heads=model.heads[index],
            halo=window[0] // 2 * columns if own < rows else 0,
            multiply_adds=block_multiply_adds(width, model.hidden(index), window),
        )


def _on_rank(work: Workload, layout: Layout) -> tuple[float, float]:
    """The number of parameters on a tp rank, and how many of them are replicated."""
    counts = zip(work.parameters.by_head, layout.stages, strict=True)
    sharded = sum(count for count, mode in counts if mode == "heads")
    return work.parameters.total - sharded * (1 - 1 / layout.tp), work.parameters.total - sharded


def _state_bytes(work: Workload, layout: Layout) -> float:
    """Bytes of weights, gradients and optimizer state, with their temporary copies."""
    (local, copied), sizes = _on_rank(work, layout), work.parameters
    shards = layout.dp if layout.fsdp else 1
    # Beside the gradients: DDP's buckets, and the buffer for the sum over tp.
    buffers = (local if layout.dp > 1 and not layout.fsdp else 0) + (copied if layout.tp > 1 else 0)
    values = (local + sizes.training * (local * (1 + work.slots) + buffers)) / shards
    if layout.fsdp:
        gathered = (2 * sizes.largest_block + sizes.outside_blocks) * (
            2 * work.half + 2 * work.full
        )
        return work.full * values + gathered + work.half * local
    return work.full * values + work.half * local


def _held_by_a_block(work: Workload, stage: _Stage, stream: float, recompute: Recompute) -> float:
    """The activations that a block saves for backward, as counted on CUDA.

    The unit is one [tokens, channels] tensor in the matmul dtype, and `stream` is the size of the
    block's input in that unit. The plain form, which saves more than the fused one, is assumed for
    `model.kernels=auto` and for windows that are too large for the kernel.
    """
    model, is_v2 = work.model, work.model.version == 2
    hidden = model.mlp_ratio * (2 if recompute == "none" else 1)
    if recompute == "full":
        return 0.2 + 2 * stream + is_v2
    if model.kernels == "fused" and stage.area <= LARGEST_AREA:
        return 2.2 + 2 * is_v2 + stage.inner * (4 + hidden)
    if is_v2:
        return 8.2 + stage.inner * (9.5 + hidden)
    return (6.2 if recompute == "none" else 0.2 + 2 * stream) + stage.inner * (5 + hidden)


def _activation_bytes(
    work: Workload, layout: Layout, counts: Counts, recompute: Recompute
) -> float:
    """Peak activation memory: what the stages so far have saved, plus one block's backward."""
    held = peak = 0.0
    for index, stage in enumerate(_stages(work, layout, counts)):
        unit, stream = stage.values * work.half, work.full / work.half if index == 0 else 1
        # Beside the blocks: the merge, the embedding, and the windows' masks.
        held += unit * (2 + 4 * (index == 0)) + 8 * stage.tokens * stage.area
        held += unit * stage.depth * _held_by_a_block(work, stage, stream, recompute)
        scores = stage.area * stage.heads / stage.width
        temporary = 2 + 2 * stream + stage.inner * (work.model.mlp_ratio + 2 * scores)
        if recompute == "full":  # One branch at a time is computed again.
            temporary += _held_by_a_block(work, stage, stream, "none") / 2
        peak = max(peak, held + unit * temporary)
    return peak


def memory(
    work: Workload, layout: Layout, images: int, counts: Counts, recompute: Recompute
) -> float:
    """The peak bytes of a rank that loads `images` a step, with `counts` in each micro-batch."""
    pixels = work.model.in_chans * work.size[0] * work.size[1]
    # Two batches, mixup's copies, the loader's queue, and the noise for erasing.
    data = max(images, 1) * (4 * work.full * (pixels + work.classes) + 4 * pixels)
    data += 13 * work.full * pixels
    temporary = _activation_bytes(work, layout, counts, recompute)
    if work.model.kernels == "auto":
        # Tuning holds a branch's input and output with their gradients, while the plain form in
        # fp32 runs on some images of them.
        stage = max(_stages(work, layout, counts), key=lambda stage: stage.values)
        at_once = min(stage.values, max(LARGEST_REFERENCE, stage.values // stage.images))
        temporary = max(temporary, 4 * work.full * (stage.values + 2 * at_once) + 160 * at_once)
    at_start = work.full * work.parameters.total * (1.5 if layout.sharded else 1)
    return CUDA_BYTES + MARGIN * max(at_start, _state_bytes(work, layout) + data + temporary)


def cost(work: Workload, layout: Layout, passes: list[Counts], recompute: Recompute) -> Cost:
    """Estimate the first micro-batch, and scale that by the number of images in the step."""
    counts, tp, dp = passes[0], layout.tp, layout.dp
    times = sum(map(sum, passes)) / sum(counts)
    stages = list(_stages(work, layout, counts))
    alone = Layout(1, 1, False, tuple("batch" for _ in stages))
    least = sum(stage.flops for stage in _stages(work, alone, (sum(counts),))) / tp
    flops = RECOMPUTED[recompute] * sum(stage.flops for stage in stages)

    ring_factor = 2 * (tp - 1) / tp  # The share of a tensor that a ring all-reduce sends.
    sent, before = 0.0, "batch"
    for stage in stages:
        if stage.mode == "heads":
            sent += 4 * stage.depth * ring_factor * stage.values
        sent += 4 * (stage.depth // 2) * stage.images * stage.halo * stage.width
        sent += 2 * stage.values * (stage.mode != before)
        before = stage.mode
    (local, copied), training = _on_rank(work, layout), work.parameters.training
    tp_bytes = times * sent * work.half
    tp_bytes += ring_factor * training * copied * work.full / (dp if layout.fsdp else 1)
    each = len(passes) * (2 * work.half + training * work.full) if layout.fsdp else 0
    dp_bytes = (dp - 1) / dp * local * (each or 2 * training * work.full)

    computing = times * flops / FLOPS
    host = SECONDS_A_BLOCK * sum(work.model.depths) * (1 + layout.fsdp)
    seconds = computing + len(passes) * host
    seconds += tp_bytes / (LINK if tp <= HOST_RANKS else NETWORK)
    # DDP's communication overlaps the last backward, and FSDP's overlaps every pass. At least a
    # tenth of it is assumed not to be hidden.
    sending = dp_bytes / (LINK if tp * dp <= HOST_RANKS else NETWORK)
    seconds += max(sending / 10, sending - computing * (1 if layout.fsdp else 2 / 3 / times))
    return Cost(seconds, dp_bytes, tp_bytes, flops / least, len(passes))
