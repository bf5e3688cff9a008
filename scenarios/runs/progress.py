"""Progress bars for long work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

Advance = Callable[[float, str], None]
"""Takes the fraction of the work that is done, and a short status."""


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Advance]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    console = Console(stderr=True, quiet=not shown)
    with Progress(*columns, console=console, disable=not shown, refresh_per_second=4) as progress:
        task = progress.add_task(title, total=1, status="")
        yield lambda fraction, status: progress.update(task, completed=fraction, status=status)
