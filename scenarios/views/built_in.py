"""Importing this registers each modality's view, as `VIEWS` does."""

# ruff: noqa: F401
from . import graphs, images, tables, text
