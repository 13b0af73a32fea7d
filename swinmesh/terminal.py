"""Progress bars that show on a terminal and stay out of log files and pipes."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

from swinmesh import ranks

console = Console(highlight=False)


def interactive() -> bool:
    """Whether this process is the one that draws on a terminal."""
    return console.is_terminal and ranks.rank() == 0


def progress(*columns: ProgressColumn) -> Progress:
    """A bar with a description, `columns` and the time left; it vanishes when it is done."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not interactive(),
    )
