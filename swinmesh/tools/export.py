"""`swinmesh export`"""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from swinmesh.configs.schema import Config
from swinmesh.engine.tasks.base import problem_of
from swinmesh.run.pretrained import preprocessing, restore
from swinmesh.runtime import ranks
from swinmesh.runtime.errors import UserError
from swinmesh.swin.weights.export import export
from swinmesh.swin.weights.sources import split_name

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    if not config.out:
        raise UserError(
            "out is not set. Give out= the file to write, such as swin.safetensors; format= says "
            "for which library."
        )
    if ranks.rank():
        return 0
    out = Path(config.out).expanduser()
    if config.checkpoint:
        paths = out.resolve(), Path(split_name(config.checkpoint)[0]).expanduser().resolve()
        # A transformers folder and its weights file are the same source.
        if len({path.parent if path.name == "model.safetensors" else path for path in paths}) == 1:
            raise UserError(f"out={out} would replace the weights being read. Choose another name.")
    model, weights, classes, task, settled = restore(config, device=torch.device("cpu"))
    format = "onnx" if out.suffix == ".onnx" and "format" not in config.given else config.format
    stated = replace(weights.metadata, preprocessing=preprocessing(settled))
    if "task" in config.given:
        stated = replace(stated, problem=stated.problem or problem_of(task))
    verb = "Replaced" if out.is_file() else "Wrote"
    export(model.float(), out, format, stated)
    size = settled.model
    log.info(
        f"{verb} {out} in format {format}: Swin {size.name} with width {size.width}, depths "
        f"{list(size.depths)}, heads {list(size.heads)}, patch {size.patch}, window {size.window} "
        f"and {len(classes.names) or 'no'} classes."
    )
    return 0
