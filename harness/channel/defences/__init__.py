"""The seam for defences, and the built-in ones. Importing this package registers them."""

from . import clip, mixup, noise, precode, prune, soteria  # noqa: F401
from .clip import Clip
from .defence import DEFENCES, TRAINING_STAGES, Defence, Step
from .noise import GaussianNoise

__all__ = ["DEFENCES", "TRAINING_STAGES", "Clip", "Defence", "GaussianNoise", "Step"]
