"""`swinmesh export`"""

import logging
import os
from pathlib import Path

from swinmesh.configs.schema import Config
from swinmesh.errors import UserError
from swinmesh.swin.export import export
from swinmesh.tools.restore import preprocessing, restore

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    if not config.out:
        raise UserError(
            "out is not set. Give out= the file to write, such as swin.safetensors; format= says "
            "for which library."
        )
    if os.environ.get("RANK", "0") != "0":
        return 0
    out = Path(config.out).expanduser()
    if config.checkpoint:
        paths = out.resolve(), Path(config.checkpoint).expanduser().resolve()
        # A transformers folder and its weights file are the same source.
        if len({path.parent if path.name == "model.safetensors" else path for path in paths}) == 1:
            raise UserError(f"out={out} would replace the weights being read. Choose another name.")
    model, weights, _, settled = restore(config)
    export(model.float(), out, config.format, preprocessing(settled), weights.notes.classes)
    size = settled.model
    log.info(
        f"Wrote {out} in format {config.format}: Swin {size.name} with width {size.width}, depths "
        f"{list(size.depths)}, heads {list(size.heads)}, patch {size.patch}, window {size.window} "
        f"and {model.num_classes} classes."
    )
    return 0
