"""Read a table from delimited text, as spreadsheets, editors and scripts save it.

pandas parses. This module decides only where the table starts and which rows hold no data.
"""

import io
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.cell_text import LARGEST, MISSING, number, shows_decimal_comma, why_no_number
from ..core.errors import InputError
from ..core.memory import check_memory
from ..core.user_files import read_text

_SEPARATORS = "\t;,| "
_ROWS_TO_FIND_A_HEADER_IN = 20
_LINE_WITH_DATA = re.compile(rb'^(?![#%] )[\t;,| "]*[^\t;,| "\n].*', re.MULTILINE)
_OTHER_MARK = bytes.maketrans(b",.", b".,")

Rows = dict[int, list[str]]
"""Cells, less any empty last ones, by the number that a spreadsheet shows beside the row."""


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], headed: bool | None = False
) -> "Table":
    """The table under the first row that `is_header`.

    If none is, `headed` says whether the table's first row is a header. With None, its cells do.
    The separator is the one under which that row turns up. Use it and the table within
    `blamed_on(path)`, which names the file in errors.
    """
    return Table(*find_layout(table_bytes(path), is_header, headed))


def table_bytes(path: Path) -> bytes:
    """The file in UTF-8, without the marks that some programs put at its ends."""
    return unicodedata.normalize("NFC", read_text(path)).lstrip("\ufeff").rstrip("\x1a").encode()


class Layout(NamedTuple):
    """Where a table starts and how its cells are set apart, as `Table` takes them."""

    data: bytes
    separator: str
    head: Rows
    header: list[str] | None
    skipped: int


def find_layout(
    data: bytes,
    is_header: Callable[[list[str]], bool],
    headed: bool | None,
    separators: str = _SEPARATORS,
    fewest_names: int = 2,
) -> Layout:
    heads = {}
    for separator in separators:
        heads[separator] = head = _first_rows(data, separator)
        for row, cells in head.items():
            if len(cells) >= fewest_names and is_header(cells):
                return Layout(data, separator, head, cells, row)
    separator = max(separators, key=lambda separator: _rows_split(heads[separator]))
    head = heads[separator]
    title = list(takewhile(lambda row: len(head[row]) == 1, head))
    skipped = title[-1] if 0 < len(title) < len(head) else 0
    rows = [row for row in head if row > skipped]
    if rows and (headed or (headed is None and _starts_with_names([head[row] for row in rows]))):
        return Layout(data, separator, head, head[rows[0]], rows[0])
    return Layout(data, separator, head, None, skipped)


def _starts_with_names(rows: list[list[str]]) -> bool:
    """Names stand above numbers, or are words that their columns never repeat, or count from 0."""

    def is_number(cell: str) -> bool:
        return any(map(str.isdigit, cell)) and not math.isnan(number(cell.replace(",", "."), "."))

    columns = [(cells[0], cells[1:]) for cells in zip_longest(*rows, fillvalue="")]
    columns = [(first, rest) for first, rest in columns if first.lower() not in MISSING]
    words = [(first, rest) for first, rest in columns if not is_number(first)]
    if any(2 * sum(map(is_number, rest)) > len(rest) for _, rest in words):
        return True
    if len(words) == len(columns):
        return not any(first in rest for first, rest in words)
    return len(columns) > 2 and all(first == str(at) for at, (first, _) in enumerate(columns))


class Table:
    """The rows that hold data: not the blank ones, comments, or repeats of the header.

    Attributes:
        header: The columns' names, if it has any.
        title: The rows above the header or, without one, the first rows that have one cell.
        rows: Each row's number, as a spreadsheet shows it.
        width: The number of columns. A row that is shorter has empty cells.
    """

    def __init__(
        self,
        data: bytes,
        separator: str,
        head: Rows,
        header: list[str] | None,
        skipped: int,
        has_comments: bool = True,
    ) -> None:
        self.header = header
        self.title = {row: head[row] for row in head if row <= skipped - bool(header)}
        self._data, self._separator, self._skipped = data, separator, skipped
        self._comma_columns = {
            at
            for row in head.keys() - range(skipped + 1)
            for at, cell in enumerate(head[row])
            if shows_decimal_comma(cell)
        }
        self.width = self._widest = _most_cells(data, separator)
        self._texts: dict[int, np.ndarray] = {}
        self._numbers, count = self._parse_numbers()
        self._keep = np.arange(count)
        self._parse_texts(at for at in range(self.width) if at not in self._numbers)
        self._keep = np.flatnonzero(self._holds_data(has_comments))
        if header is not None:
            self.header = self._without_comment_mark(header)
            self._keep = self._keep[~self._repeats(self.header)]
        self.rows = self._keep + skipped + 1
        self._fit_width()

    def __len__(self) -> int:
        return len(self.rows)

    def texts(self, *columns: int) -> np.ndarray:
        """Strings of shape (columns, rows), without the spaces around them."""
        self._parse_texts(columns)
        return np.stack([self._texts[at][self._keep] for at in columns])

    def filled(self, column: int) -> np.ndarray:
        """Marks the cells of a column that are not empty."""
        if column in self._numbers:
            return ~np.isnan(self._numbers[column][self._keep])
        return self._texts[column][self._keep] != ""

    def cells(self, decimal: str, as_text: Collection[int]) -> pd.DataFrame:
        """Columns of plain numbers in float64 and all others as strings, by their rows' numbers."""
        columns = range(self.width)
        plain = {at for at in columns if at not in as_text and self._is_parsed(at, decimal)}
        self._parse_texts(at for at in columns if at not in plain)
        whole = [self._numbers[at] if at in plain else self._texts[at] for at in columns]
        return pd.DataFrame({at: whole[at][self._keep] for at in columns}, self.rows)

    def decimal_mark(self, columns: Sequence[int]) -> str | None:
        """A comma if a cell of these columns proves it to be the mark, and otherwise None."""
        if self._comma_columns.intersection(columns):
            return ","
        unparsed = [at for at in columns if not self._is_parsed(at, ".")]
        texts = pd.unique(self.texts(*unparsed).ravel()) if unparsed else ()
        return "," if any(map(shows_decimal_comma, texts)) else None

    def values(self, columns: Sequence[int], decimal: str) -> np.ndarray:
        """float32 of shape (rows, columns), with NaN where a cell is missing or no number."""
        self._parse_texts(at for at in columns if not self._is_parsed(at, decimal))
        values = np.empty((len(self), len(columns)), np.float32)
        for place, at in enumerate(columns):
            if self._is_parsed(at, decimal):
                values[:, place] = self._numbers[at][self._keep]
            else:
                codes, texts = pd.factorize(self.texts(at)[0])
                values[:, place] = np.array([number(text, decimal) for text in texts])[codes]
        return values

    def numbers(self, columns: Sequence[int], decimal: str | None = None) -> np.ndarray:
        """As `values`, but every cell must be a number. By default the cells show the mark."""
        decimal = decimal or self.decimal_mark(columns)
        values = self.values(columns, decimal or ".")
        if np.isnan(values).any():
            at, place = divmod(int(np.isnan(values).argmax()), len(columns))
            column = columns[place]
            name = self.header[column] if self.header else column + 1
            cause = why_no_number(self.texts(column)[0, at], decimal)
            raise InputError(f"Row {self.rows[at]}, column {name!r}: {cause}")
        return values

    def _is_parsed(self, column: int, decimal: str) -> bool:
        return column in self._numbers and (decimal == ",") == bool(self._comma_columns)

    def _parse_numbers(self) -> tuple[dict[int, np.ndarray], int]:
        """The columns of plain numbers, which never become strings, and the number of rows."""
        data, separator = self._data, self._separator.encode()
        if self._comma_columns:  # pandas' exact parser, set to commas, would accept points too.
            data, separator = data.translate(_OTHER_MARK), separator.translate(_OTHER_MARK)
        frame = _parse(data, separator.decode(), self.width, self._skipped, na_values=[""])
        numbers = {}
        for at, (_, column) in enumerate(frame.items()):
            if column.dtype.kind in "iuf":
                values = column.to_numpy(np.float64)
                if not (abs(values) > LARGEST).any():
                    numbers[at] = values
        return numbers, len(frame)

    def _parse_texts(self, columns: Iterable[int]) -> None:
        wanted = sorted(set(columns) - self._texts.keys())
        if not wanted:
            return
        frame = _parse(
            self._data, self._separator, self._widest, self._skipped, usecols=wanted, dtype=object
        )
        for at, (_, column) in zip(wanted, frame.items(), strict=True):
            codes, texts = pd.factorize(column.to_numpy())
            self._texts[at] = np.array([text.strip() for text in texts], object)[codes]

    def _holds_data(self, has_comments: bool) -> np.ndarray:
        beyond_first = reduce(
            np.logical_or, map(self.filled, range(1, self.width)), np.zeros(len(self._keep), bool)
        )
        holds_data = beyond_first | self.filled(0)
        if has_comments and 0 not in self._numbers:
            alone = np.flatnonzero(~beyond_first)
            holds_data[alone] &= np.array([c[:1] != "#" for c in self._texts[0][alone]], bool)
        return holds_data

    def _used_width(self) -> int:
        return next((at + 1 for at in range(self.width)[::-1] if self.filled(at).any()), 0)

    def _without_comment_mark(self, header: list[str]) -> list[str]:
        """NumPy writes its header as a comment, whose mark is then a cell that no row has."""
        if header[0] != "#" or self._used_width() >= len(header):
            return header
        last_line = self._data.rstrip(b"\n").rpartition(b"\n")[2]
        is_short = _most_cells(last_line, self._separator) < len(header)
        return header[1:] if is_short or self._separator == " " else header

    def _repeats(self, header: list[str]) -> np.ndarray:
        """Marks repeats of the header, as in joined files. One makes text of each named column."""
        named = [at for at, name in enumerate(header) if name and not name.isdigit()]
        if not named or any(at in self._numbers for at in named):
            return np.zeros(len(self._keep), bool)
        return np.all(self.texts(*named) == np.array(header, object)[named, None], axis=0)

    def _fit_width(self) -> None:
        used = self._used_width()
        if self.header is None:
            self.width = used
            return
        self.width = len(self.header)
        if used > self.width:
            first = reduce(np.logical_or, map(self.filled, range(self.width, used))).argmax()
            raise InputError(
                f"Row {self.rows[first]} has more cells than the header's {self.width}."
            )


def _parse(data: bytes, separator: str, width: int, skipped: int, **options: Any) -> pd.DataFrame:
    """`width` columns, and a row for each one after the first `skipped`, blank or not."""
    cells = (data.count(b"\n") + 1) * width
    check_memory(24 * cells, f"Its {cells:,} cells", "Save fewer rows or columns.")
    # pandas takes the width from the first row, which in the file may be a title.
    names = separator.join(map(str, range(width))).encode()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Those are read again as text.
            return pd.read_csv(
                io.BytesIO(names + b"\n" + data),
                sep=separator,
                skiprows=range(1, skipped + 1),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                **options,
            )
    except (ValueError, OverflowError) as error:
        cause = str(error).rpartition("C error: ")[2].strip()
        raise InputError(f"It cannot be read as a table: {cause}. Is a quote left open?") from None


def _most_cells(data: bytes, separator: str) -> int:
    """No row has more cells than this."""
    mark = separator.encode()
    if b'"' in data:  # A row may go on in the next line.
        quoted = rb'(?<![^\n%s]) *(?:"[^"]*")+' % mark
        data = re.sub(quoted, lambda cell: cell[0].replace(b"\n", b""), data)
    if separator == " ":
        return 1 + max((len(line.split()) for line in io.BytesIO(data)), default=0)
    return 1 + max((line.count(mark) for line in io.BytesIO(data)), default=0)


def _first_rows(data: bytes, separator: str) -> Rows:
    lines = list(islice(_LINE_WITH_DATA.finditer(data), _ROWS_TO_FIND_A_HEADER_IN + 1))
    head = data[: lines[-1].end()] if len(lines) > _ROWS_TO_FIND_A_HEADER_IN else data
    head += b'\n#"'  # Closes a quoted cell that the cut fell in. This last row is left out.
    rows: Rows = {}
    with suppress(InputError):  # Under the wrong separator, quotes need not pair up.
        frame = _parse(head, separator, _most_cells(head, separator), 0, dtype=object)
        for row, texts in enumerate(frame.to_numpy()[:-1].tolist(), 1):
            cells = [text.strip() for text in texts]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[row] = cells
    return rows


def _rows_split(head: Rows) -> int:
    """How many rows have several cells. Comments do not count, and a short title does."""
    rows = [cells for cells in head.values() if cells[0].partition(" ")[0] not in ("#", "%")]
    is_split = [len(cells) > 1 for cells in rows or head.values()]
    title = is_split.index(True) if any(is_split) else 0
    return sum(is_split) + (title if 2 * title < len(is_split) else 0)
