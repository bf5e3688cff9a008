"""Keep what a strategy remembers between rounds, such as a server optimizer's moments."""

from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from meta import Params

from ..core.trees import pack, unpack
from .records import to_record, to_tensors


def save_strategy(strategy: Strategy) -> tuple[Params, list[str]]:
    """Its attributes as tensors, and the names of those that only pickle could store."""
    unsaved: list[str] = []

    def attributes(owner: Strategy) -> dict[str, tuple[str, Any]]:
        found: dict[str, tuple[str, Any]] = {}
        for name, value in vars(owner).items():
            if isinstance(value, Strategy):
                found[name] = "strategy", attributes(value)
            elif isinstance(value, ArrayRecord):
                found[name] = "record", to_tensors(value)
            elif not callable(value):
                try:
                    pack(value)
                    found[name] = "value", value
                except TypeError:
                    unsaved.append(name)
        return found

    return pack(attributes(strategy)), unsaved


def restore_strategy(strategy: Strategy, tensors: Params) -> None:
    def restore(owner: Strategy, attributes: dict[str, tuple[str, Any]]) -> None:
        for name, (kind, value) in attributes.items():
            if kind == "strategy":
                restore(getattr(owner, name), value)
            else:
                setattr(owner, name, to_record(value) if kind == "record" else value)

    restore(strategy, unpack(tensors))
