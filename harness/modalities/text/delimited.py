"""Read texts from CSV and TSV, where quotes, commas and a leading # may belong to a text."""

import csv
import io
from collections.abc import Collection
from pathlib import Path

from ...core.cell_text import column_key
from ...core.errors import InputError
from ...core.user_files import MAX_FILE_BYTES
from ...data.table_files import Table, find_layout, table_bytes

_WORDS = 3
"""A first row with more in a cell is an example, however its other cells look."""


def read_delimited(
    path: Path, names: Collection[str], header: bool | None, quoted: bool | None
) -> Table:
    """The table, whose header is the first row that has one of `names`, if any has."""
    keys = {key for key in map(column_key, names) if key and not key.isdigit()}
    text = table_bytes(path)

    def is_header(cells: list[str]) -> bool:
        return header is not False and any(column_key(cell) in keys for cell in cells)

    # Never a space. Spreadsheets also save a CSV with semicolons or tabs.
    separators = "\t,;" if path.suffix.lower() == ".csv" else "\t"
    separator = find_layout(text, is_header, header, separators, fewest_names=1).separator
    if quoted is False or not _has_quoted_cells(text.decode(), separator, quoted):
        text = _enclosed(text.decode(), separator).encode()
    layout = find_layout(text, is_header, header, separator, fewest_names=1)
    first = layout.header or []
    if header is None and not is_header(first) and any(len(c.split()) > _WORDS for c in first):
        layout = find_layout(text, is_header, False, separator, fewest_names=1)
    table = Table(*layout, has_comments=False)
    if not len(table):
        raise InputError("It holds no texts.")
    if table.header and _could_be_an_example(table, keys, header):
        raise InputError(
            f"Row {layout.skipped} could be the header, or an example. If the file has no header, "
            "set dataset.header = false. If it has, set that to true, and make it the first row."
        )
    if table.header is None and not (full := table.filled(table.width - 1)).all():
        short, long = table.rows[full.argmin()], table.rows[full.argmax()]
        raise InputError(
            f"Row {long} has {table.width} cells, and row {short} has fewer. Fill in any that is "
            f"missing, and put a text that holds {separator!r} in quotes."
        )
    return table


def _could_be_an_example(table: Table, keys: Collection[str], header: bool | None) -> bool:
    """A text or a class may be a word such as "comment", and then stands among others like it."""
    names = enumerate(table.header or ())
    recurs = [name in table.texts(at)[0] for at, name in names if column_key(name) in keys]
    has_rows_above = any(len(cells) >= max(table.width, 2) for cells in table.title.values())
    return has_rows_above or (header is None and len(recurs) == 1 and recurs[0])


def _has_quoted_cells(text: str, separator: str, quoted: bool | None) -> bool:
    """Whether its quotes enclose cells. A stray one would join the rows up to the next.

    A TSV need not quote at all, so one whose quotes do not pair up is read as it stands.
    """
    remedy = "If quotes are part of the texts, and enclose no cells, set dataset.quoted = false."
    lines, first = text.split("\n"), 0
    # Lines that differ in their commas show that a CSV's quotes enclose cells.
    is_even = len({line.count(separator) for line in lines} - {0}) == 1
    is_open = quoted is None and (is_even or separator == "\t")
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    usual_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        for cells in rows:
            own = [line for line in lines[first : rows.line_num] if line.strip()]
            are_rows = all(line.count(separator) == len(cells) - 1 for line in own)
            if is_open and len(own) > 1 and len(cells) > 1 and are_rows:
                raise InputError(
                    f"Lines {first + 1} to {rows.line_num} may be one row with a quoted text, or a "
                    f"row each. For one row, set dataset.quoted = true. {remedy}"
                )
            first = rows.line_num
    except csv.Error:
        if quoted is None and separator == "\t":
            return False
        raise InputError(f"Line {first + 1} has a quote that encloses no cell. {remedy}") from None
    finally:
        csv.field_size_limit(usual_limit)
    return True


def _enclosed(text: str, separator: str) -> str:
    """With a row for each line, and quotes around the cells that have quotes of their own."""
    out = io.StringIO()
    rows = (line.split(separator) for line in text.split("\n"))
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()
