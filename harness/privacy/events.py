"""What a mechanism spends, as it declares itself. One accountant composes these."""

from dataclasses import dataclass


class PrivacyEvent:
    """A step that bounds what one example or client can change, or that adds noise."""


@dataclass(frozen=True)
class Clipping(PrivacyEvent):
    """Declares that the whole update leaves with an L2 norm of at most `norm`.

    Return it from a defence's `privacy_event`. Followed at once by `GaussianNoising`, it gives an
    epsilon for each client.
    """

    norm: float


@dataclass(frozen=True)
class GaussianNoising(PrivacyEvent):
    """Declares that independent Gaussian noise of standard deviation `std` is added to every entry.

    Return it from a defence's `privacy_event`. It gives an epsilon only right after a `Clipping`.
    """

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
    """Declares that a client algorithm uses its examples only in one call of `context.train`.

    Return it from the algorithm's `privacy_event`. All else that the algorithm sends is then
    computed from the result of DP-SGD, so DP-SGD's epsilon still holds.
    """
