"""How a round's clients run: in this process, or as Flower nodes."""

from .. import flower

__all__ = ["flower"]  # Imported first, for the switches that it sets.
