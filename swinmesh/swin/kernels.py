"""Window attention in Triton. `fused` launches these kernels.

A program takes one head through a run of windows, and holds all keys of a window at once, so the
softmax is whole and the attention matrix never leaves the chip. Tiles are powers of two: `ROWS`
queries by `KEYS` keys by `CHANNELS`, of which `AREA` by `AREA` by `DEPTH` are real.
"""

# Triton reads a kernel's annotations as its own types, and tensors there have none.
# mypy: allow-untyped-defs
import triton
import triton.language as tl

# Drop path changes these from step to step, and Triton would build a kernel for each kind of value.
_jit = triton.jit(do_not_specialize=["total", "run"])


@triton.jit
def _bias(bias, head, rows, keys, AREA: tl.constexpr):
    """[ROWS, KEYS], with the keys that only fill the tile shut out of the softmax."""
    real = (rows[:, None] < AREA) & (keys[None, :] < AREA)
    tile = tl.load(bias + (head * AREA + rows[:, None]) * AREA + keys[None, :], real, other=0.0)
    return tl.where(keys[None, :] < AREA, tile.to(tl.float32), float("-inf"))


@triton.jit
def _weights(
    q,
    k,
    bias,
    regions,
    window,
    rows,
    keys,
    masked,
    AREA: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * SCALE + bias
    if WINDOWS > 0:
        labels = regions + window % WINDOWS * AREA
        mine = tl.load(labels + rows, rows < AREA, other=0)
        theirs = tl.load(labels + keys, keys < AREA, other=0)
        scores += tl.where(mine[:, None] == theirs[None, :], 0.0, masked)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def _tile(slots, stride, AREA: tl.constexpr, DEPTH: tl.constexpr, CHANNELS: tl.constexpr):
    """The offsets of one head's channels in some slots of a window, and which of them are real."""
    channels = tl.arange(0, CHANNELS)[None, :]
    return slots[:, None] * stride + channels, (slots[:, None] < AREA) & (channels < DEPTH)


@_jit
def forward(
    qkv,  # [total, AREA, HEADS, 3, DEPTH]
    bias,  # [HEADS, AREA, AREA]
    regions,  # [WINDOWS, AREA]; WINDOWS is 0 if there is no mask
    out,  # [total, AREA, HEADS, DEPTH]
    total,
    run,
    masked,
    HEADS: tl.constexpr,
    AREA: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head = tl.program_id(0)
    first = tl.program_id(1).to(tl.int64) * run
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    keys = tl.arange(0, KEYS)
    at_q, is_q = _tile(rows, HEADS * 3 * DEPTH, AREA, DEPTH, CHANNELS)
    at_k, is_k = _tile(keys, HEADS * 3 * DEPTH, AREA, DEPTH, CHANNELS)
    at_out, _ = _tile(rows, HEADS * DEPTH, AREA, DEPTH, CHANNELS)
    shared = _bias(bias, head, rows, keys, AREA)

    for step in range(tl.minimum(run, total - first).to(tl.int32)):
        window = first + step
        start = (window * AREA * HEADS + head) * DEPTH
        q = tl.load(qkv + 3 * start + at_q, is_q, other=0.0)
        k = tl.load(qkv + 3 * start + DEPTH + at_k, is_k, other=0.0)
        v = tl.load(qkv + 3 * start + 2 * DEPTH + at_k, is_k, other=0.0)
        weights = _weights(
            q, k, shared, regions, window, rows, keys, masked, AREA, SCALE, WINDOWS, PRECISION
        )
        mixed = tl.dot(weights.to(v.dtype), v, input_precision=PRECISION)
        tl.store(out + start + at_out, mixed.to(v.dtype), is_q)


@_jit
def backward(
    qkv,
    bias,
    regions,
    d_out,
    d_qkv,
    d_bias,  # [runs, HEADS, AREA, AREA] of zeros: a sum for each program, so that none contend
    total,
    run,
    masked,
    HEADS: tl.constexpr,
    AREA: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head = tl.program_id(0)
    first = tl.program_id(1).to(tl.int64) * run
    keys = tl.arange(0, KEYS)
    at_k, is_k = _tile(keys, HEADS * 3 * DEPTH, AREA, DEPTH, CHANNELS)
    d_bias += (tl.program_id(1) * HEADS + head) * AREA * AREA
    # If one tile covers the window, the bias and its gradient stay in registers for the whole run.
    if ROWS == KEYS:
        shared = _bias(bias, head, keys, keys, AREA)
        d_shared = tl.zeros((ROWS, KEYS), tl.float32)

    for step in range(tl.minimum(run, total - first).to(tl.int32)):
        window = first + step
        start = (window * AREA * HEADS + head) * DEPTH
        k = tl.load(qkv + 3 * start + DEPTH + at_k, is_k, other=0.0)
        v = tl.load(qkv + 3 * start + 2 * DEPTH + at_k, is_k, other=0.0)
        d_k = tl.zeros((KEYS, CHANNELS), tl.float32)
        d_v = tl.zeros((KEYS, CHANNELS), tl.float32)
        for top in range(0, AREA, ROWS):
            rows = top + tl.arange(0, ROWS)
            at_q, is_q = _tile(rows, HEADS * 3 * DEPTH, AREA, DEPTH, CHANNELS)
            at_out, _ = _tile(rows, HEADS * DEPTH, AREA, DEPTH, CHANNELS)
            q = tl.load(qkv + 3 * start + at_q, is_q, other=0.0)
            d_mixed = tl.load(d_out + start + at_out, is_q, other=0.0)
            tile = shared if ROWS == KEYS else _bias(bias, head, rows, keys, AREA)
            weights = _weights(
                q, k, tile, regions, window, rows, keys, masked, AREA, SCALE, WINDOWS, PRECISION
            )
            d_v += tl.dot(tl.trans(weights.to(v.dtype)), d_mixed, input_precision=PRECISION)
            d_weights = tl.dot(d_mixed, tl.trans(v), input_precision=PRECISION)
            d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
            if ROWS == KEYS:
                d_shared += d_scores
            else:
                real = (rows[:, None] < AREA) & (keys[None, :] < AREA)
                at = rows[:, None] * AREA + keys[None, :]
                tl.atomic_add(d_bias + at, d_scores, real, sem="relaxed")
            narrow = d_scores.to(q.dtype)
            d_k += tl.dot(tl.trans(narrow), q, input_precision=PRECISION)
            d_q = tl.dot(narrow, k, input_precision=PRECISION) * SCALE
            tl.store(d_qkv + 3 * start + at_q, d_q.to(q.dtype), is_q)
        tl.store(d_qkv + 3 * start + DEPTH + at_k, (d_k * SCALE).to(k.dtype), is_k)
        tl.store(d_qkv + 3 * start + 2 * DEPTH + at_k, d_v.to(v.dtype), is_k)

    if ROWS == KEYS:
        whole = (keys[:, None] < AREA) & (keys[None, :] < AREA)
        tl.store(d_bias + keys[:, None] * AREA + keys[None, :], d_shared, whole)
