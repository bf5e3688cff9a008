"""`rounds.jsonl`: a line for each round, appended before the round's checkpoint is written."""

import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.storage import START_AGAIN, append, damaged, write_atomically

Row = dict[str, Any]
ROUNDS = "rounds.jsonl"
_CHECKSUM = "rounds_crc32"


class RoundLog:
    """Appends to a run's lines. Opening it drops all but `kept`."""

    def __init__(self, run: Path, kept: list[Row]) -> None:
        self._path, lines = run / ROUNDS, as_lines(kept)
        self._checksum = zlib.crc32(lines.encode())
        if self._path.exists() or kept:
            write_atomically(self._path, lines)

    def append(self, row: Row) -> dict[str, int]:
        """Returns the fields by which the next checkpoint's header vouches for every line."""
        line = as_lines([row])
        append(self._path, line)
        self._checksum = zlib.crc32(line.encode(), self._checksum)
        return {_CHECKSUM: self._checksum}


def as_lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def read_rounds(run: Path, keys: Collection[str]) -> list[Row]:
    """Rows that have `keys`, without a last line that was torn as it was written."""
    path = run / ROUNDS
    rows: list[Row] = []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            if line is lines[-1] and not line.endswith(b"\n"):
                break
            raise damaged(path, f"line {number} is not JSON", START_AGAIN) from None
        is_row = isinstance(row, dict) and type(row.get("round")) is int and row.keys() >= {*keys}
        if not is_row or (rows and row["round"] <= rows[-1]["round"]):
            raise damaged(path, f"line {number} is not the next round's", START_AGAIN)
        rows.append(row)
    return rows


def check_vouched_for(
    run: Path, rows: list[Row], checkpoint: Path, header: Mapping[str, Any]
) -> None:
    """Catches an altered line, and a checkpoint from another run."""
    if _CHECKSUM in header and header[_CHECKSUM] != zlib.crc32(as_lines(rows).encode()):
        raise InputError(
            f"{run / ROUNDS} does not match {checkpoint}, so one of them is damaged or is "
            f"another run's. {START_AGAIN}"
        )


def check_recorded(run: Path, rows: list[Row], finished: int) -> None:
    if len(rows) < finished:
        raise damaged(run / ROUNDS, f"it has {len(rows)} of its {finished} lines", START_AGAIN)
