"""A differentiable imitation of the channel: its stages' own stand-ins, and derived ones."""

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from harness.channel.compressor import StandIn
from harness.channel.messages import joined
from harness.channel.payload import from_bytes
from harness.observation import Observation
from harness.privacy.distortion import Distortion, Stage
from meta import Params

from ..derived import Decoded, Derived, has_stand_in, sees_update
from .derivation import derivation
from .trials import Layout, through

_TOP_K = Distortion(masked=True, keeps_largest=True)


def channel_stand_in(observation: Observation) -> StandIn:
    """Takes what the true data would hand to the channel to what arrived, as far as is known."""
    found = derivation(observation)
    if found.message is None:
        return _declared_stand_in(observation)
    arrived = joined(observation.update, observation.extras)
    layout, imitate = Layout(arrived), _declared_stand_in(found.message)
    with torch.no_grad():
        plain = layout.flat(joined(found.message.update, found.message.extras))
        drawn = layout.flat(arrived) - through(found.forwards, plain)
    redo = layout.lifted(lambda vector: through(found.forwards, vector) + drawn)
    return lambda sent: redo(imitate(sent))


def _declared_stand_in(observation: Observation) -> StandIn:
    channel, arrived = observation.channel, joined(observation.update, observation.extras)
    on_update = [stage for stage in (*channel.defences, channel.compressor) if sees_update(stage)]
    is_single = observation.clients is None  # A sum shows no client's mask or length.
    is_top_k = channel.distortion() == _TOP_K and any(s.distortion().masked for s in on_update)
    if is_single and is_top_k and not channel.error_feedback:
        return _below_the_sent(arrived)

    defences = [d.linearised() if isinstance(d, Decoded) else d for d in channel.defences]
    device = next(iter(arrived.values())).device
    payload = {name: t.to(device) for name, t in from_bytes(observation.payload)[0].items()}
    own = channel.model_copy(update={"defences": tuple(defences)}).stand_in(payload)
    is_masked = is_single and any(s.distortion().masked and not has_stand_in(s) for s in on_update)
    scales = {_free_scale(stage) for stage in on_update if is_single}

    def imitate(sent: Params) -> Params:
        sent = own(sent)
        if is_masked:
            sent = {name: t * (arrived[name] != 0) for name, t in sent.items()}
        if "each" in scales:
            return {
                name: _scaled({name: t}, {name: arrived[name]})[name] for name, t in sent.items()
            }
        return _scaled(sent, arrived) if "whole" in scales else sent

    return imitate


def norm(tensors: Params) -> Tensor:
    wide = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors.values())
    return torch.stack([tensor.norm() for tensor in wide]).norm()


def _free_scale(stage: Stage) -> str | None:
    if isinstance(stage, Derived):
        return stage.free_scale
    return "whole" if stage.distortion().scaled and not has_stand_in(stage) else None


def _scaled(sent: Params, arrived: Params) -> Params:
    gain = norm(arrived) / norm(sent).clamp(min=1e-30)
    return {name: gain * tensor for name, tensor in sent.items()}


def _below_the_sent(arrived: Params) -> StandIn:
    """Top-k also says that every entry it left out is smaller than those it sent."""
    is_sent = {name: tensor != 0 for name, tensor in arrived.items()}
    least = {n: float(t[is_sent[n]].abs().min()) for n, t in arrived.items() if t.any()}
    overall = min(least.values(), default=0.0)
    return lambda sent: {
        name: torch.where(is_sent[name], tensor, softshrink(tensor, least.get(name, overall)))
        for name, tensor in sent.items()
    }
