"""Find by trial what a stage does to an update, once all that can be undone has been."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from harness.privacy.distortion import Distortion

from .trials import Layout, Run

_DRAWS = 8
EXACT = 2e-4
"""A relative error that is no more than a client's own rounding leaves in an update."""


class Kind(IntEnum):
    """From the best that an attacker can hope for to the worst."""

    EXACT = 0
    READABLE = 1
    """A mask, a positive factor for each tensor, or both. The message shows them."""
    NEAR = 2
    """The output still points the input's way, as after rounding or a projection."""
    UNKNOWN = 3


@dataclass(frozen=True, eq=False)
class Remainder:
    """What trials showed.

    Attributes:
        error: The relative change of the tensor that changed most.
        gains: The factor by which each tensor was typically multiplied.
        scales_apart: Whether tensors get different factors.
    """

    kind: Kind
    distortion: Distortion
    error: float = torch.inf
    gains: Tensor | None = None
    scales_apart: bool = False

    def is_better_than(self, other: "Remainder") -> bool:
        if self.kind is other.kind is Kind.NEAR:
            return self.error < other.error / 2
        return self.kind < other.kind


UNKNOWN = Remainder(Kind.UNKNOWN, Distortion(unknown=True))


def measure(run: Run, layout: Layout, probe: Tensor, is_random: bool) -> Remainder:
    """The worst of several draws."""
    trials = []
    for draw in range(1, 1 + (_DRAWS if is_random else 1)):
        trials.append(_compare(layout, probe, run(probe, draw), is_random))
        if trials[-1].kind is Kind.UNKNOWN:
            return UNKNOWN
    worst = max(trials, key=lambda trial: (trial.kind, trial.error))
    gains = torch.stack([trial.gains for trial in trials if trial.gains is not None])
    distortion = replace(
        worst.distortion,
        scaled=any(trial.distortion.scaled for trial in trials),
        masked=any(trial.distortion.masked for trial in trials),
    )
    is_apart = any(trial.scales_apart for trial in trials)
    return Remainder(worst.kind, distortion, worst.error, gains.median(0).values, is_apart)


def _compare(layout: Layout, probe: Tensor, out: Tensor, is_random: bool) -> Remainder:
    exact, error = EXACT + 4 * layout.eps, layout.error(out, probe)
    is_kept = out != 0
    is_live = layout.sums(is_kept) > 0
    gains = (layout.sums(out * probe) / layout.norms(probe * is_kept).square()).where(is_live, 1)
    if error < exact:
        return Remainder(Kind.EXACT, Distortion(), error, gains)
    if not (out.isfinite().all() and (gains > 0).all()):
        return UNKNOWN
    live = gains[is_live] if is_live.any() else gains
    if layout.error(layout.spread(gains) * probe * is_kept, out) < exact:
        is_masked = not is_kept.all()
        distortion = Distortion(
            scaled=bool(((live - 1).abs() > exact).any()),
            masked=is_masked,
            keeps_largest=is_masked and _keeps_largest(layout, probe.abs(), is_kept),
        )
        is_apart = bool(live.max() > (1 + 2 * exact) * live.min())
        return Remainder(Kind.READABLE, distortion, error, gains, is_apart)

    overlap, length = layout.sums(out * probe), layout.norms(out)
    is_aligned = overlap >= 0.7 * length * layout.norms(probe)
    keeps_signs = layout.sums(out * probe.sign()) >= 0.9 * layout.sums(out.abs())
    is_projection = (overlap - length.square()).abs() <= 0.02 * length.square()
    if not (is_aligned | keeps_signs | is_projection).all():
        return UNKNOWN
    if not is_random:
        is_projected = bool(is_projection.all() and not keeps_signs.all())
        distortion = Distortion(projected=is_projected, rounded=not is_projected)
        return Remainder(Kind.NEAR, distortion, error, gains)
    gain = float(out.double() @ probe.double() / probe.double().square().sum())
    noise = float((out - gain * probe).double().square().mean().sqrt())
    return Remainder(Kind.NEAR, Distortion(noise=noise, scaled=abs(gain - 1) > 0.05), error, gains)


def _keeps_largest(layout: Layout, sizes: Tensor, is_kept: Tensor) -> bool:
    pairs = zip(layout.parts(sizes), layout.parts(is_kept), strict=True)
    largest_left = [(own * ~kept).max() for own, kept in pairs]
    least_kept = [own.min() for own in layout.parts(sizes.where(is_kept, torch.inf))]
    # A tensor of which nothing arrives is taken to lie below all that does.
    return all(
        left <= 1.001 * (kept if kept.isfinite() else min(least_kept))
        for left, kept in zip(largest_left, least_kept, strict=True)
    )
