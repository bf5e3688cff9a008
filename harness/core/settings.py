"""The one rule by which settings override others: defaults, then a file, flags and `--set`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import InputError


def laid_over(lower: Any, upper: Any, *, keep_optimizer: bool = False, key: str = "") -> Any:
    """`upper`, with whatever it leaves unsaid taken from `lower`. Neither is changed.

    Tables merge, and a name stands for a table with that name alone. A table that names another
    component starts afresh, and so does an object.

    Args:
        keep_optimizer: An optimizer's settings outlive a change of its name. The user's own
            should; a default rate suits only the optimizer that it came with.
        key: The dotted key of the setting that both are values of.
    """
    naming = "optimizer" if key.rpartition(".")[2] == "optimizer" else "name"
    if isinstance(upper, Mapping):
        table = upper
        if isinstance(lower, str | Path):
            lower = {naming: lower}
        if isinstance(lower, list | tuple) and naming not in table:
            raise InputError(f"{key}: this is a list, with no settings of its own. Give it whole.")
    elif isinstance(upper, str | Path) and str(upper).lower() != "none":
        table = {naming: upper}
    else:
        return upper
    if not isinstance(lower, Mapping):
        return upper
    if naming in lower and naming in table:
        if _same_name(lower[naming], table[naming]):
            table = {**table, naming: lower[naming]}
        elif not (keep_optimizer and naming == "optimizer"):
            return upper
    merged = dict(lower)
    for name, value in table.items():
        inner = f"{key}.{name}".removeprefix(".")
        merged[name] = laid_over(lower.get(name), value, keep_optimizer=keep_optimizer, key=inner)
    return merged


def plain_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _same_name(first: Any, second: Any) -> bool:
    """A registered name has several spellings, and a path has one."""
    first, second = str(first), str(second)
    is_path = any(sign in first for sign in "./\\")
    return first == second if is_path else plain_name(first) == plain_name(second)
