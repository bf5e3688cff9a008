"""The path by which the first release's manual imports these. `harness` exports both."""

from ..modalities.examples import Examples
from ..modalities.images.examples import ImageExamples

__all__ = ["Examples", "ImageExamples"]
