"""Which stages an attack can take at their word."""

from contextlib import suppress

from torch import Tensor

from harness.channel.channel import Channel
from harness.channel.compressor import Compressor
from harness.channel.defences import Defence
from harness.observation import Observation
from harness.privacy.distortion import Distortion

from ..derived import Derived, has_stand_in
from .remainder import EXACT
from .trials import Layout


def is_as_declared(
    stage: Defence | Compressor, seen: Observation, layout: Layout, like: Tensor
) -> bool:
    """Whether what it declares is enough to model it, and holds on an update that is `like`."""
    declared = stage.distortion()
    if isinstance(stage, Derived):
        return stage.is_tried
    if isinstance(stage, Compressor):
        if stage.lossless or has_stand_in(stage):
            return True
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
        probe = layout.probe(like)
        return _bears_out(declared, layout, probe, layout.sending(alone)(probe, 0))
    return False


def _bears_out(declared: Distortion, layout: Layout, probe: Tensor, out: Tensor) -> bool:
    if declared.rounded or declared.projected:
        return bool((layout.sums(out * probe) >= 0).all())
    meant = probe * (out != 0) if declared.masked else probe
    if declared.scaled:
        meant = meant * (layout.sums(out * meant).sum() / layout.sums(meant**2).sum()).clamp(min=0)
    roots = layout.sizes.sqrt()
    left = layout.norms(out - meant) / roots
    slack = declared.noise * (0.05 + 4 / roots)
    rounding = (EXACT + 4 * layout.eps) * layout.norms(out) / roots
    return bool(((left - declared.noise).abs() <= slack + rounding).all())
