"""The weights that a malicious server sends, so that one layer sorts a client's examples."""

from .weights import craft

__all__ = ["craft"]
