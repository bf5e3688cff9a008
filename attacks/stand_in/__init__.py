"""What an attacker who knows the channel's code makes of it."""

from .imitation import channel_stand_in, has_stand_in, imitates, norm, sees_update
from .undoing import undone, unmodelled

__all__ = [
    "channel_stand_in",
    "has_stand_in",
    "imitates",
    "norm",
    "sees_update",
    "undone",
    "unmodelled",
]
