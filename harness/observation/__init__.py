"""All that an attack gets."""

from .observation import Observation

__all__ = ["Observation"]
