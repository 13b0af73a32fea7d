"""The DALI pipeline. It draws nothing: every choice comes in with the batch."""

from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, pipeline_def, types
from nvidia.dali import math as dali_math
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType, DALIImageType, DALIInterpType

from swinmesh.data.dali.reader import FLOOR, LUMA, Branch, DaliReader
from swinmesh.data.randaugment import fill_colour

_UINT8, _INT32, _FLOAT = DALIDataType.UINT8, DALIDataType.INT32, DALIDataType.FLOAT


def define(reader: DaliReader, on_gpu: bool, **options: int | None) -> Pipeline:
    """A pipeline that turns one batch of a reader's inputs into uint8 images in each run.

    It reads the content in place, so that must outlive the run. `options` are a DALI Pipeline's.
    """
    graph = pipeline_def(enable_conditionals=True)(_graph)
    return graph(reader, on_gpu, prefetch_queue_depth=1, exec_dynamic=True, **options)


def input_names(reader: DaliReader) -> list[str]:
    """The reader's outputs that the graph has a use for."""
    names = ["content", "region_start", "region_end"]
    if reader.source.encoded:
        names += ["box_start", "box_size"]
    if reader.augment and reader.augment.padding:
        names += ["shift"]
    for layer in range(reader.augment.rand_ops if reader.augment else 0):
        names += [f"branch{layer}", f"parameters{layer}"]
    return names


def _graph(reader: DaliReader, on_gpu: bool) -> DataNode:
    height, width = reader.data.size
    images: Any
    if reader.source.encoded:
        images = fn.decoders.image_slice(
            fn.external_source(name="content", dtype=_UINT8, ndim=1, no_copy=True),
            start=fn.external_source(name="box_start", dtype=_INT32, ndim=1),
            shape=fn.external_source(name="box_size", dtype=_INT32, ndim=1),
            axis_names="WH",
            device="mixed" if on_gpu else "cpu",
            output_type=DALIImageType.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,
            # Which images the hardware decoder gets depends on their place in the rank's batch.
            hw_decoder_load=0.0,
        )
    else:
        images = fn.external_source(name="content", dtype=_UINT8, layout="HWC", no_copy=True)
        images = images.gpu() if on_gpu else images
    images = fn.resize(
        images,
        size=[height, width],
        roi_start=fn.external_source(name="region_start", dtype=_FLOAT, ndim=1),
        roi_end=fn.external_source(name="region_end", dtype=_FLOAT, ndim=1),
        interp_type=DALIInterpType.INTERP_CUBIC,
        antialias=True,
    )
    if reader.augment is not None and reader.augment.padding > 0:
        images = fn.slice(
            images,
            start=fn.external_source(name="shift", dtype=_INT32, ndim=1),
            shape=[width, height],
            axis_names="WH",
            out_of_bounds_policy="pad",
        )
    for layer in range(reader.augment.rand_ops if reader.augment is not None else 0):
        branch = fn.external_source(name=f"branch{layer}", dtype=_INT32, ndim=0)
        values = fn.external_source(name=f"parameters{layer}", dtype=_FLOAT, ndim=1)
        if branch != int(Branch.SKIP):
            images = _operate(images, branch, values, fill_colour(reader.data.mean))
    return images


def _operate(
    images: DataNode, branch: DataNode, values: DataNode, fill: tuple[int, ...]
) -> DataNode:
    """DALI turns these conditions into splits of the batch."""
    if branch == int(Branch.WARP):
        # A warp fills all channels with one value, so the fill colour is moved to zero for it.
        centred = _minus(images, [float(level) for level in fill], _FLOAT)
        matrix = fn.reshape(values[:6], shape=[2, 3])
        warped = fn.warp_affine(centred, matrix=matrix, fill_value=0.0)
        result = _minus(warped, [-level - FLOOR for level in fill], _UINT8)
    elif branch == int(Branch.RECOLOR):
        result = fn.coord_transform(images, MT=fn.reshape(values, shape=[3, 4]), dtype=_UINT8)
    elif branch == int(Branch.SHARPEN):
        result = fn.filter(images, fn.reshape(values[:9], shape=[3, 3]), border="clamp")
    elif branch == int(Branch.CONTRAST):
        grey = fn.reductions.mean(fn.coord_transform(images, M=LUMA.astype(np.float32).tolist()))
        offset = (1 - values[0]) * dali_math.floor(grey + 0.5) + FLOOR
        result = fn.cast(images * values[0] + offset, dtype=_UINT8)
    elif branch == int(Branch.AUTO_CONTRAST):
        low = fn.reductions.min(images, axes=[0, 1], keep_dims=True)
        span = fn.reductions.max(images, axes=[0, 1], keep_dims=True) - low
        scale = 255 / (span + 255 * (span == 0))  # A flat channel stays as it is.
        result = fn.cast(images * scale + (FLOOR - low * (span > 0) * scale), dtype=_UINT8)
    elif branch == int(Branch.EQUALIZE):
        result = fn.equalize(images)
    elif branch == int(Branch.POSTERIZE):
        result = images & fn.cast(values[0], dtype=_UINT8)
    elif branch == int(Branch.SOLARIZE):
        result = images ^ ((images >= values[0]) * types.Constant(255).uint8())
    else:
        result = images + (images < types.Constant(128).uint8()) * fn.cast(values[0], dtype=_UINT8)
    return result


def _minus(images: DataNode, colour: list[float], dtype: DALIDataType) -> DataNode:
    """On a CPU this operator is the fastest of those that can subtract a colour."""
    return fn.crop_mirror_normalize(images, mean=colour, output_layout="HWC", dtype=dtype)
