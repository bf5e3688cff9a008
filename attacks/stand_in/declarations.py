"""Which stages an attack can take at their word."""

from contextlib import suppress

from torch import Tensor

from harness.channel.channel import Channel
from harness.channel.compressor import Compressor
from harness.channel.defences import Defence
from harness.observation import Observation
from harness.privacy.distortion import Distortion

from ..derived import Derived, has_stand_in
from .patterns import pattern_in
from .remainder import EXACT
from .trials import Layout

_FEW = 64
_OVERLAP = 0.3
"""A projection and unbiased rounding have 1, and a map that scrambles the update has 0."""


def is_as_declared(
    stage: Defence | Compressor, seen: Observation, layout: Layout, like: Tensor
) -> bool:
    """Whether what it declares is enough to model it, and holds on an update that is `like`."""
    declared = stage.distortion()
    if isinstance(stage, Derived):
        return stage.is_tried
    if isinstance(stage, Compressor):
        if stage.lossless or (has_stand_in(stage) and _is_built_in(stage)):
            return True
        if has_stand_in(stage):
            declared = Distortion(rounded=True)  # Its stand-in needs only the update's direction.
        alone, is_hidden = Channel(compressor=stage), False
    elif stage.overrides("decode_update"):
        return False
    else:
        whole = seen.channel.distortion()
        is_hidden = declared.masked and bool(whole.noise or whole.rounded or whole.projected)
        alone = Channel(defences=[stage])
    is_hidden |= seen.clients is not None and (declared.masked or declared.scaled)
    needs_stand_in = declared.rounded or declared.projected or is_hidden
    if declared.unknown or (needs_stand_in and not has_stand_in(stage)):
        return False
    with suppress(Exception):  # A plug-in may raise anything at what it was not written for.
        probe, run = layout.probe(like), layout.sending(alone)
        if not _bears_out(declared, layout, probe, out := run(probe, 0)):
            return False
        # Each trial is as dear as a message, and the built-in noise needs no more of them.
        if not declared.noise or _is_built_in(stage):
            return True
        fresh = layout.norms(out - run(probe, 1)) / layout.sizes.sqrt()
        is_fresh = bool(((fresh > 0.7 * declared.noise) | (layout.sizes < _FEW)).all())
        return is_fresh and not pattern_in(run, layout, probe)
    return False


def _is_built_in(stage: Defence | Compressor) -> bool:
    return type(stage).__module__.startswith("harness.")


def _bears_out(declared: Distortion, layout: Layout, probe: Tensor, out: Tensor) -> bool:
    if declared.rounded or declared.projected:
        overlaps, shorter = layout.sums(out * probe), min(out.norm(), probe.norm())
        return bool((overlaps >= 0).all() and overlaps.sum() >= _OVERLAP * shorter**2)
    meant = probe * (out != 0) if declared.masked else probe
    if declared.scaled:
        meant = meant * (layout.sums(out * meant).sum() / layout.sums(meant**2).sum()).clamp(min=0)
    roots = layout.sizes.sqrt()
    left = layout.norms(out - meant) / roots
    slack = declared.noise * (0.05 + 4 / roots)
    rounding = (EXACT + 4 * layout.eps) * layout.norms(out) / roots
    return bool(((left - declared.noise).abs() <= slack + rounding).all())
