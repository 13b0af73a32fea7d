"""The table from which `model.kernels=auto` chooses."""

import logging

from swinmesh.swin.fused.candidates import uses_triton
from swinmesh.tools.bench.contenders import Setup
from swinmesh.tools.bench.timing import Row
from swinmesh.tools.wiring import build
from swinmesh.tools.wiring.kernel_survey import survey

log = logging.getLogger(__name__)


def kernels(setup: Setup) -> list[Row]:
    config, rows = setup.config, []
    if not uses_triton(setup.device, setup.precision.dtype):
        log.info("There is nothing to choose from: the Triton kernels need a GPU, and no fp64.")
        return []
    arguments = config.data.size, setup.batch_size, setup.precision, config.train.recompute
    for place, verdict, choice in survey(
        config.model, *arguments, compiled=build.compiles(config, setup.device)
    ):
        for result in verdict:
            row = {"name": f"{place}, {result.name}", "chosen": result.name == choice}
            found = {"step_seconds": result.seconds, "gap": result.gap, "fault": result.fault}
            rows.append(row | {key: value for key, value in found.items() if value is not None})
    return rows
