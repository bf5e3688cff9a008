"""Quieten Flower's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_only(level: int) -> Iterator[None]:
    """Within this context, Flower logs nothing below that level."""
    logger = logging.getLogger("flwr")
    usual = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(usual)
