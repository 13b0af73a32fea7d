"""Branches and merges as single autograd operators, over any back end."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.runtime.errors import UserError
from swinmesh.swin import stock
from swinmesh.swin.attention import cosine, window_attention
from swinmesh.swin.drop_path import Kept, add, take
from swinmesh.swin.fused.interface import (
    NEIGHBOURS,
    Form,
    Gradients,
    Held,
    Job,
    Weights,
    compute_dtype,
)
from swinmesh.swin.geometry import Gather, Windows, reorder, restore


def residual(branch: Any, x: Tensor, kept: Kept, form: Form, windows: Windows | None) -> Tensor:
    """x + drop_path(branch(x)), for a stock attention or MLP branch."""
    (norm, first, second), post_norm = stock.weighted(branch), stock.has_post_norm(branch)
    weights = Weights(norm.weight, norm.bias, first.weight, first.bias, None, second.weight)
    if windows is not None and post_norm:
        bias = branch.qkv_bias() if first.bias is None else branch.qkv_bias() + first.bias
        table = branch.bias_table(windows)
        weights = weights._replace(first_bias=bias, table=table, scale=branch.scale())
    elif windows is not None:
        weights = weights._replace(table=branch.table)
    order, dtype = None if windows is None else windows.order, compute_dtype(x)
    job = Job(kept, order, windows, True, float(norm.eps), post_norm, dtype, form.recompute)
    if not is_split(branch):
        return _apply(job, form, x, weights._replace(second_bias=second.bias))
    # The collectives are the plain form's, so they match between ranks that use other forms.
    job, form = job._replace(kept=Kept(), adds=False), Form(form.backend, form.recompute)
    if post_norm:
        part = _apply(
            job, form, first.enter(take(x, kept)), weights._replace(gain=None, shift=None)
        )
        return add(x, norm(second.leave(part)), kept)
    return add(x, second.leave(_apply(job, form, norm.enter(take(x, kept)), weights)), kept)


def is_split(branch: nn.Module) -> bool:
    """Whether a stock branch is sharded by tensor parallel."""
    return hasattr(type(stock.linears(branch)[-1]), "leave")


def merge(module: Any, x: Tensor, neighbours: Gather, form: Form) -> Tensor:
    """What a stock `PatchMerging` gives."""
    (norm, linear), post_norm = stock.weighted(module), stock.has_post_norm(module)
    eps, dtype = float(norm.eps), compute_dtype(x)
    job = Job(Kept(), neighbours.order, None, False, eps, post_norm, dtype, form.recompute)
    if x.shape[1] != neighbours.inverse.shape[0]:
        raise UserError(
            f"A merge of {len(neighbours.inverse)} tokens cannot take an input of shape "
            f"{list(x.shape)}. A hook before it has changed their number."
        )
    if neighbours.padded:
        x = F.pad(x, (0, 0, 0, 1))
    return _apply(job, form, x, Weights(norm.weight, norm.bias, linear.weight, linear.bias))


def project_patches(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """The patch embedding's convolution as one product: [B, bands, H, W] -> [B, tokens, C]"""
    patch = conv.kernel_size[0]
    rows, columns = images.shape[2] // patch, images.shape[3] // patch
    pixels = images[:, :, : rows * patch, : columns * patch]
    pixels = pixels.unflatten(3, (columns, patch)).unflatten(2, (rows, patch))
    # One copy both reorders and casts.
    patches = pixels.permute(0, 2, 4, 1, 3, 5).to(
        compute_dtype(images), memory_format=torch.contiguous_format
    )
    return F.linear(patches.flatten(3).flatten(1, 2), conv.weight.flatten(1), conv.bias)


def _apply(job: Job, form: Form, x: Tensor, weights: Weights) -> Tensor:
    assert form.backend is not None
    _check_shapes(job, x, weights)
    x = x.contiguous()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Fused.apply(job, form, x, *weights)[0]
    out = _output(job, form, x, weights)
    form.backend.forward(job._replace(recompute=None), weights, x, out)
    return out


def _check_shapes(job: Job, x: Tensor, weights: Weights) -> None:
    """A kernel would read past the end of a tensor where the plain form raises an error."""
    (_, tokens, width), (inner, inputs) = x.shape, weights.first.shape
    if weights.second is None:
        fits = inputs == NEIGHBOURS * width
    else:
        parts = 1 if job.windows is None else 3
        fits = inputs == width and weights.second.shape == (width, inner / parts)
        fits &= job.windows is None or job.windows.tokens == tokens
    normed = inner if job.post_norm and weights.second is None else inputs
    if not fits or (weights.gain is not None and weights.gain.shape != (normed,)):
        shapes = [list(weight.shape) for weight in weights if weight is not None]
        raise UserError(
            f"A branch whose weights have the shapes {shapes} cannot take an input of shape "
            f"{list(x.shape)}. One of its layers, or a hook before it, has the wrong size."
        )


def _output(job: Job, form: Form, x: Tensor, weights: Weights) -> Tensor:
    if job.adds:
        return _target(x, job.kept, form.owns_input)
    if weights.second is not None:
        return torch.empty_like(x, dtype=job.dtype)
    assert job.order is not None
    return x.new_empty(len(x), len(job.order) // NEIGHBOURS, len(weights.first), dtype=job.dtype)


def _target(stream: Tensor, kept: Kept, owned: bool) -> Tensor:
    """The tensor that a branch writes into. It already holds the dropped samples."""
    if owned:
        return stream
    drops = kept.samples is not None and len(kept.samples) < len(stream)
    return stream.clone() if drops else torch.empty_like(stream)


def _is_batched(gradient: Tensor) -> bool:
    """Whether it stands for several gradients at once, as in a vectorised Jacobian."""
    try:
        gradient.untyped_storage()
    except NotImplementedError:
        return True
    return False


class _Fused(torch.autograd.Function):
    """The second output is a placeholder for the input in the autograd graph, and takes no memory.

    The input itself is not saved, and gradients of gradients need a graph edge that leads to it.
    """

    @staticmethod
    def forward(ctx: Any, job: Job, form: Form, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        assert form.backend is not None
        weights = Weights(*parameters)
        out = _output(job, form, x, weights)
        held = form.backend.forward(job, weights, x, out)
        if out is x:
            ctx.mark_dirty(x)
        stand_in = x.new_empty_strided(x.shape, (0, 0, 0))
        ctx.job, ctx.form, ctx.block_length = job, form, len(held[0])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stand_in, *weights, *(tensor for block in held for tensor in block))
        return out, stand_in

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_stand_in: Tensor | None) -> tuple[Any, ...]:
        job, form, count = ctx.job, ctx.form, len(Weights._fields)
        wants_input, *wanted = ctx.needs_input_grad[2:]
        stand_in, *saved = ctx.saved_tensors
        weights, step = Weights(*saved[:count]), ctx.block_length
        held = [tuple(saved[start : start + step]) for start in range(count, len(saved), step)]
        d_x = None
        grads: Gradients = [None] * count
        if d_out is not None and (torch.is_grad_enabled() or _is_batched(d_out)):
            d_x, *grads = _differentiable_backward(job, weights, held, stand_in, d_out)
        elif d_out is not None:
            d_out = d_out.contiguous()
            if wants_input and job.adds:
                d_x = _target(d_out, job.kept, form.owns_gradient)
            elif wants_input:
                d_x = d_out.new_empty(stand_in.shape, dtype=stand_in.dtype)
            grads = form.backend.backward(job, weights, held, d_out, d_x, tuple(wanted))
        if d_stand_in is not None:
            d_x = d_stand_in.clone() if d_x is None else d_x + d_stand_in
        return None, None, d_x, *grads


class _Zeros(torch.autograd.Function):
    """Zeros that take the place of a tensor in the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.new_zeros(x.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """`torch.func` needs this method, though there is nothing to save."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _differentiable_backward(
    job: Job, weights: Weights, held: Held, stand_in: Tensor, d_out: Tensor
) -> list[Tensor | None]:
    """The gradients of the input and of each weight, from a second pass in plain operators.

    It serves gradients of gradients, and batched ones.
    """
    out, leaves = _forward_again(job, weights, held, stand_in)
    inputs = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    grads = iter(torch.autograd.grad(out, inputs, d_out, create_graph=torch.is_grad_enabled()))
    return [next(grads) if leaf is not None and leaf.requires_grad else None for leaf in leaves]


@torch.enable_grad()
def _forward_again(
    job: Job, weights: Weights, held: Held, stand_in: Tensor
) -> tuple[Tensor, list[Any]]:
    # Through views, autograd stops here instead of going on into the operator that called us.
    leaves: list[Any] = [
        _Zeros.apply(stand_in),
        *(w if w is None else w.view_as(w) for w in weights),
    ]
    x, weights = leaves[0], Weights(*leaves[1:])
    order = None if job.order is None else Gather(job.order, job.order.argsort(), padded=False)
    blocks: Any = held
    # V1 gets its rows without their means, which its norm subtracts anyway.
    values = torch.cat([b[0] if job.post_norm else b[0] / b[1].view(-1, 1) for b in blocks])
    rows = reorder(take(x, job.kept), order)
    rows = rows.reshape(len(rows), -1, values.shape[1])
    with torch.autocast(x.device.type, job.dtype, enabled=job.dtype != weights.first.dtype):
        out = _branch(job, weights, rows + values.view_as(rows).to(x.dtype))
    if weights.second is not None:
        out = restore(out, order)
    if job.adds:
        out = add(x, out, job.kept)
    return out, leaves


def _branch(job: Job, weights: Weights, x: Tensor) -> Tensor:
    def norm(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[2:], weights.gain, weights.shift, job.eps)

    x = F.linear(x if job.post_norm else norm(x), weights.first)
    padding = None if job.windows is None else job.windows.padding
    x = reorder(x, padding)
    if weights.first_bias is not None:
        x = x + weights.first_bias.to(x.dtype)
    if weights.second is not None:
        if job.windows is None or weights.table is None:
            x = F.gelu(x)
        else:
            x = x if weights.scale is None else cosine(x, weights.scale)
            x = window_attention(x, weights.table, job.windows._replace(backend="matmul"), False)
        x = F.linear(restore(x, padding), weights.second, weights.second_bias)
    return norm(x).to(x.dtype) if job.post_norm and weights.gain is not None else x
