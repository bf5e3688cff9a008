"""What a client does in a round. Each algorithm has a file."""

from . import ditto, fedavg, fedbn, fednova, fedper, fedprox, per_fedavg, reptile, scaffold

__all__ = [
    "ditto",
    "fedavg",
    "fedbn",
    "fednova",
    "fedper",
    "fedprox",
    "per_fedavg",
    "reptile",
    "scaffold",
]
