"""Importing this registers the engines, as their registry does."""

# ruff: noqa: F401
from . import ray, vectorised
