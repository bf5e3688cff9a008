"""Lay the settings that suit a dataset under the user's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.settings import laid_over
from ..data.dataset import DATASETS, Dataset, data_root


def with_dataset_defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if "dataset" not in given:
        return given
    given = {**given, "dataset": claimed(given["dataset"])}
    try:
        dataset = find_dataset(given["dataset"], given.get("data"))
    except InputError:
        return given  # The field's own validator raises it again, under its key.
    defaults = dataset.defaults_for(given)
    return laid_over(defaults, {**given, "dataset": defaults.get("dataset", dataset)})


def find_dataset(value: Any, data: Any) -> Dataset:
    """A file's content says which kind of dataset it is, and it may lie in this run's `data`."""
    table = value if isinstance(value, Mapping) else {"name": value}
    name = table.get("name")
    if isinstance(name, str | Path) and isinstance(data, str | Path):
        first = DATASETS.build(name) if str(name) not in DATASETS else None
        path = getattr(first, "path", None)
        if path is not None and not path.exists() and (data_root(data) / path).exists():
            there = data_root(data) / path
            if type(DATASETS.build(there)) is not type(first):
                return DATASETS.resolve({**table, "name": there})
    return DATASETS.resolve(value)


def claimed(value: Any) -> Any:
    """`value`, under the name of any dataset whose own settings it has."""
    for name in DATASETS if isinstance(value, Mapping) else ():
        if (settings := DATASETS[name].claim(value)) is not None:
            return {"name": name, **settings}
    return value
