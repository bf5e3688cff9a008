"""What a mechanism spends, as it declares itself. One accountant composes these."""

from dataclasses import dataclass


class PrivacyEvent:
    """A step that bounds what one example or client can change, or that adds noise."""


@dataclass(frozen=True)
class Clipping(PrivacyEvent):
    """The whole update leaves with an L2 norm of at most `norm`."""

    norm: float


@dataclass(frozen=True)
class GaussianNoising(PrivacyEvent):
    """Independent Gaussian noise of standard deviation `std` is added to every entry."""

    std: float


@dataclass(frozen=True)
class SampledGaussianSteps(PrivacyEvent):
    """Each step sums bounded gradients of a Poisson sample of the client's examples, and adds
    Gaussian noise of `noise_multiplier` times that bound. It does so `per_step` times, each with
    a sample and noise of its own."""

    noise_multiplier: float
    per_step: int = 1


@dataclass(frozen=True)
class PostProcessing(PrivacyEvent):
    """A client algorithm meets its examples in one call of `context.train`, and nowhere else."""
