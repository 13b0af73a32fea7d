"""Export to ONNX, checked by running the file."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from swinmesh.errors import UserError, require
from swinmesh.swin.geometry import Size


def write_onnx(model: nn.Module, size: Size, path: Path, metadata: Mapping[str, str]) -> None:
    """One file that maps `images` [batch, 3, height, width] to `logits`, for any batch size."""
    require("onnxscript", "onnx", "format=onnx")
    runtime = require("onnxruntime", "onnx", "format=onnx")
    for library in ("onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)

    model.eval()
    images = torch.randn(3, 3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (images[:2].clone(),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes={"images": {0: torch.export.Dim("batch")}},
            dynamo=True,
            verbose=False,
        )
        expected = model(images)
    assert program is not None
    program.model.metadata_props.update(metadata)
    program.save(path, external_data=False)

    # The exporter falls back to a fixed batch silently, so test a size that it has not seen.
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": images.numpy()})
    gap = (torch.from_numpy(logits) - expected).abs().max().item()
    if not gap <= 1e-3 * max(1, expected.abs().max().item()):
        raise UserError(
            f"ONNX Runtime's logits are {gap:.2g} away from ours, so nothing was written. Try "
            "other versions of onnxruntime and onnxscript, or another format."
        )
