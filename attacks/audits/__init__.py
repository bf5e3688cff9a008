"""Questions put to messages. Importing this registers the built-in ones, in the order shown."""

from . import content, labels, membership  # noqa: F401
