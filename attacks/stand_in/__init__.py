"""What an attacker who knows the defences' code makes of them."""

from .derivation import derivation, undone, undone_over_steps, unmodelled
from .imitation import channel_stand_in, norm

__all__ = ["channel_stand_in", "derivation", "norm", "undone", "undone_over_steps", "unmodelled"]
