"""What a client does in a round. Each algorithm has a file."""

from . import fedavg, fedprox, per_fedavg, reptile

__all__ = ["fedavg", "fedprox", "per_fedavg", "reptile"]
