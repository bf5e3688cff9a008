"""A federation: its settings, its server, its clients and their checkpoint."""

from .. import flower

__all__ = ["flower"]  # Imported first, for the switches that it sets.
