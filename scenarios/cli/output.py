"""What commands print."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ..views.formats import visible
from ..views.table import Table

INTERRUPTED = 130
"""The exit status after Ctrl-C."""


def print_paragraph(text: str) -> None:
    console = Console()
    console.print(_plain(text), end="\n\n", soft_wrap=not console.is_terminal)


def print_table(table: Table) -> None:
    if not table.rows:
        return
    columns = (Column(_plain(cell), overflow="fold") for cell in table.header)
    drawn = RichTable(
        *columns, title=_plain(table.title), title_justify="left", box=box.SIMPLE_HEAD
    )
    drawn.columns[0].no_wrap = True
    for row in table.rows:
        drawn.add_row(*map(_plain, row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A file or a pipe has no edge to fold at.
    console.print(drawn)
    for note in table.notes:
        console.print(_plain(note))


def _plain(text: str) -> Text:
    """Brackets in a user's names or text are no markup, and escapes do not reach the terminal."""
    return Text("\n".join(map(visible, text.split("\n"))))


def print_report_path(path: Path) -> None:
    print(f"Report: {path.resolve()}")


@contextmanager
def printed_log(shown: bool) -> Iterator[None]:
    logger = logging.getLogger("metamonkey")
    handler, level = logging.StreamHandler(), logger.level
    if shown:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
