"""Printing one layout's plan, or the layouts that fit a device."""

from collections.abc import Iterable

from rich.table import Table

from swinmesh.configs.schema import Config
from swinmesh.runtime import terminal
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.text import shell
from swinmesh.tools.plan.search import Candidate, search
from swinmesh.tools.plan.trace import make_plan, worst_phase

SHOWN = 5


def run(config: Config) -> None:
    if config.plan.memory_gib is None:
        _describe(config)
    else:
        _recommend(config, config.plan.memory_gib)
    if config.curriculum.phases:
        print(f"This is the curriculum's worst phase: {worst_phase(config)}.")
    if config.task.teacher:
        print("The teacher is not counted. Each rank holds it whole.")


def _in_words(candidate: Candidate) -> str:
    cost = candidate.cost
    return (
        f"{candidate.memory / 2**30:,.1f} GiB; sends {cost.dp_bytes / 2**20:,.0f} MiB on dp and "
        f"{cost.tp_bytes / 2**20:,.0f} on tp; {cost.work:.2f} x the least computation; "
        f"{cost.passes} {'pass' if cost.passes == 1 else 'passes'}\n     {shell(*candidate.keys)}"
    )


def _recommend(config: Config, gib: float) -> None:
    found = search(config, gib * 2**30)
    height, width = config.data.size
    what = (
        f"{config.model.name} at {height} x {width} px, {found.precision}, batch "
        f"{config.train.batch_size:,} on {config.world_size or config.nproc:,} ranks"
    )
    if not found.fitting:
        raise UserError(
            f"No layout of {what} fits plan.memory_gib={gib:g}. The nearest needs "
            f"{_in_words(found.smallest)}\nUse more ranks, a smaller model, or a lower "
            "data.image_size."
        )
    print(f"Layouts of {what} that fit {gib:g} GiB, best first:\n")
    for place, candidate in enumerate(found.fitting[:SHOWN], 1):
        print(f"  {place}. {_in_words(candidate)}")
    print(
        "\nThese are modelled figures, for one rank and one step. Memory is the peak on a GPU,\n"
        "with room for CUDA itself. Without plan.memory_gib, plan traces one layout."
    )
    if replaced := sorted(config.given & {"train.micro_batch_size", "train.recompute"}):
        print(f"These lines replace your {' and '.join(replaced)}.")
    if config.model.kernels != "fused":
        print("Memory is the plain form's, which a card may take. model.kernels=fused needs less.")
    if config.model.modify:
        print("model.modify's parameters are counted, and its activations are not.")


def _show(title: str, header: str, rows: Iterable[Iterable[str]]) -> None:
    table = Table(title=title, title_justify="left", box=None, min_width=60)
    for name in header.split("|"):
        is_number = name in ("calls", "MiB", "bytes")
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    terminal.console.print("", table, markup=False, sep="\n")


def _sizes(nbytes: int) -> tuple[str, str]:
    return f"{nbytes / 2**20:,.1f}", f"{nbytes:,}"


def _describe(config: Config) -> None:
    plan = make_plan(config)
    height, width = config.data.size
    head = "a decoder" if config.model.decoder else f"{plan.classes:,} classes"
    print(
        f"{config.model.name} at {height} x {width} px with {head}, "
        f"{plan.precision}, recompute {config.train.recompute}\n"
        f"{plan.layout.dp * plan.layout.tp:,} ranks as {plan.layout}; "
        f"batch {config.train.batch_size:,} in "
        f"{plan.passes} forward {'pass' if plan.passes == 1 else 'passes'} a step"
    )
    _show("Parameters", "name|[dp, tp]|whole shape|local shape", plan.parameters)
    _show("Activations of one pass", "name|mode|[dp, tp]|local shape", plan.activations)
    memory = plan.memory | {"total": sum(plan.memory.values())}
    _show("Memory per rank", "what|MiB|bytes", [(k, *_sizes(v)) for k, v in memory.items()])
    traffic = [(*key, str(plan.calls[key]), *_sizes(n)) for key, n in sorted(plan.traffic.items())]
    _show("Collectives per step", "axis|kind|calls|MiB|bytes", traffic)
    print(
        "\nThis is the worst case: drop path drops no sample. Activations are what a pass holds\n"
        "for backward, traced with the CPU's operators; on a GPU they are an estimate. Bytes are\n"
        "those of each collective's whole tensor; for an all-to-all, what this rank sends.\n"
        "DDP sends its bytes in buckets of about 25 MiB."
    )
