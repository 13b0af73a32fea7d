"""What a training step costs on any device: FLOPs, copies, kernels and bytes."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_COPIES = {
    "_to_copy",
    "cat",
    "clone",
    "constant_pad_nd",
    "copy_",
    "index",
    "index_select",
    "roll",
    "select_backward",
    "slice_backward",
    "stack",
}
_IDLE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}
_FUSED_PRODUCTS = {"window_attention": 2, "window_attention_backward": 5}
_FORWARD_ENDS = "forward ends"


class Operators(TorchDispatchMode):
    """Counts the eager operators that do work, their matrix-product FLOPs and their pure copies."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = self.flops = self.copied_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        self.kernels += not (op.is_view or name in _IDLE or op.namespace == "profiler")
        if op.overloadpacket in flop_registry:
            self.flops += flop_registry[op.overloadpacket](*args, **kwargs, out_val=out)
        elif name in _FUSED_PRODUCTS:
            qkv, bias, _ = args[-3:]
            self.flops += _FUSED_PRODUCTS[name] * 2 * (qkv.numel() // 3) * bias.shape[-1]
        elif name in _COPIES:
            self.copied_bytes += out.nbytes
        return out


def allocations(
    forward: Callable[[], Tensor], finish: Callable[[Tensor], object], device: torch.device
) -> dict[str, int]:
    """Run `finish(forward())`, and ask the allocator, which sees compiled code too.

    `held_bytes` are alive after `forward`, and `peak_bytes` at the worst moment; both leave out
    what was alive before. On CUDA, `kernels` are the launches.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            loss = forward()
            held = torch.cuda.memory_allocated(device) - before
            finish(loss)
            torch.cuda.synchronize(device)
        launches = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        peak = torch.cuda.max_memory_allocated(device) - before
        return {"held_bytes": held, "peak_bytes": peak, "kernels": len(launches)}

    with torch.autograd.profiler.profile(profile_memory=True) as recorded:
        loss = forward()
        with record_function(_FORWARD_ENDS):
            pass
        finish(loss)
    assert recorded.kineto_results is not None
    events = [
        e for e in recorded.kineto_results.events() if e.name() in ("[memory]", _FORWARD_ENDS)
    ]
    events.sort(key=lambda event: event.start_ns())
    alive = list(accumulate(event.nbytes() for event in events))
    border = [event.name() for event in events].index(_FORWARD_ENDS)
    return {"held_bytes": alive[border], "peak_bytes": max(alive)}
