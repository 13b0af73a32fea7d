"""Counting one library's forward and backward pass. This runs in a process on the null GPU."""

import time
from dataclasses import asdict

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from swinmesh.configs.schema import Config
from swinmesh.tools.bench.contenders import OURS, Setup, label
from swinmesh.tools.bench.timing import Row
from swinmesh.tools.bench.traffic import Traffic
from swinmesh.tools.nullgpu import Counters

WARM_UP_PASSES = 3


class PatchProduct(nn.Module):
    """A convolution over patches that do not overlap, as a product, which needs no cuDNN."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias
        self.side = convolution.kernel_size[0]

    def forward(self, x: Tensor) -> Tensor:
        side = self.side
        batch, channels, height, width = x.shape
        if height % side or width % side:
            x = x[..., : height - height % side, : width - width % side]
        cut = (batch, channels, height // side, side, width // side, side)
        x = x.view(*cut).permute(0, 2, 4, 1, 3, 5).flatten(3)  # [B, H, W, channels * side * side]
        return F.linear(x, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def count(config: Config, library: str) -> Row:
    """Counts are means over `bench.rounds` passes, since drop path changes our work in each."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Where kernels take no time, tuning them would only lengthen the compile.
    torch._inductor.config.triton.autotune_pointwise = False
    torch.manual_seed(config.seed)
    setup, passes = Setup(config, torch.device("cuda")), config.bench.rounds
    model, precision, batch = _model(setup, library), setup.precision, setup.batch_size
    images = torch.empty(batch, 3, *config.data.size, dtype=precision.dtype, device=setup.device)

    def run_pass() -> float:
        start = time.process_time()
        with precision.autocast():
            logits = model(images)
        logits.float().sum().backward()
        model.zero_grad()
        return time.process_time() - start

    for _ in range(WARM_UP_PASSES):
        run_pass()
    torch.cuda.reset_peak_memory_stats()
    before = Counters.read()
    host_seconds = min(run_pass() for _ in range(passes))
    work, peak = Counters.read() - before, torch.cuda.max_memory_allocated()
    with Traffic() as traffic:
        for _ in range(passes):
            run_pass()

    by_kind = {
        kind: {field: total / passes for field, total in asdict(cost).items()}
        for kind, cost in sorted(traffic.costs.items())
    }

    def total(field: str) -> float:
        return sum(cost[field] for cost in by_kind.values())

    return {
        "name": label(library, config.bench.compile),
        "device": torch.cuda.get_device_name(),
        "batch_size": batch,
        "precision": precision.name,
        "bytes_per_image": total("bytes") / batch,
        "read_write_bytes_per_image": total("read_write_bytes") / batch,
        "memcpy_bytes_per_image": traffic.memcpy_bytes / passes / batch,
        "flops": traffic.flops / passes,
        "launches": work.launches / passes,
        "syncs": work.syncs / passes,
        "peak_bytes": peak,
        "host_seconds": host_seconds,
        "modelled_seconds": total("modelled_seconds"),
        "by_kind": by_kind,
    }


def _model(setup: Setup, library: str) -> nn.Module:
    compiled = setup.config.bench.compile
    if library == OURS:
        return setup.model(OURS, compiled, kernels="fused")
    model = setup.model(library, compiled=False)
    convolution = model.get_submodule("patch_embed.proj")
    assert isinstance(convolution, nn.Conv2d)
    model.set_submodule("patch_embed.proj", PatchProduct(convolution))
    if compiled:
        model.compile()
    return model
