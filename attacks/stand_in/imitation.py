"""A differentiable imitation of the channel: its stages' own, completed by what they declare."""

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from harness.channel.channel import Channel
from harness.channel.compressor import Compressor, StandIn
from harness.channel.defences import Defence
from harness.channel.messages import joined
from harness.channel.payload import from_bytes
from harness.observation import Observation
from harness.privacy.distortion import Distortion, Stage
from meta import Params

_TOP_K = Distortion(masked=True, keeps_largest=True)


def channel_stand_in(observation: Observation) -> StandIn:
    """Takes what the true data would hand to the channel to what arrived, as far as is known."""
    channel, arrived = observation.channel, joined(observation.update, observation.extras)
    on_update = [stage for stage in (*channel.defences, channel.compressor) if sees_update(stage)]
    is_single = observation.clients is None  # A sum shows no client's mask or length.
    is_top_k = channel.distortion() == _TOP_K and any(s.distortion().masked for s in on_update)
    if is_single and is_top_k and not channel.error_feedback:
        return _below_the_sent(arrived)

    reachable = _before_unknown_encoding(channel)
    payload = from_bytes(observation.payload)[0] if reachable is channel else {}
    device = next(iter(arrived.values())).device
    own = reachable.stand_in({name: t.to(device) for name, t in payload.items()})
    declared = [s.distortion() for s in on_update if is_single and not has_stand_in(s)]
    is_masked, is_scaled = any(d.masked for d in declared), any(d.scaled for d in declared)

    def imitate(sent: Params) -> Params:
        sent = own(sent)
        if is_masked:
            sent = {name: t * (arrived[name] != 0) for name, t in sent.items()}
        if is_scaled:
            gain = norm(arrived) / norm(sent).clamp(min=1e-30)
            sent = {name: gain * t for name, t in sent.items()}
        return sent

    return imitate


def imitates(observation: Observation, stage: Stage) -> bool:
    """Whether `channel_stand_in` covers what `stage` does to the update."""
    reachable = _before_unknown_encoding(observation.channel)
    if not any(stage is other for other in (*reachable.defences, reachable.compressor)):
        return False
    declared = stage.distortion()
    if has_stand_in(stage):
        return True
    # Noise has no differentiable part. A mask and a factor can be read off one client's message.
    is_unreadable = observation.clients is not None and (declared.masked or declared.scaled)
    return not (declared.unknown or declared.rounded or declared.projected or is_unreadable)


def has_stand_in(stage: Stage) -> bool:
    if isinstance(stage, Defence):
        return stage.overrides("stand_in")
    methods = "imitate", "imitate_all", "stand_in"
    return any(getattr(type(stage), name) is not getattr(Compressor, name) for name in methods)


def norm(tensors: Params) -> Tensor:
    wide = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors.values())
    return torch.stack([tensor.norm() for tensor in wide]).norm()


def sees_update(stage: Stage) -> bool:
    return stage.overrides("apply") if isinstance(stage, Defence) else isinstance(stage, Compressor)


def _before_unknown_encoding(channel: Channel) -> Channel:
    """Without its stand-in, a defence that the server decodes hides the later stages too."""
    for at, defence in enumerate(channel.defences):
        if defence.overrides("decode_update") and not has_stand_in(defence):
            return Channel(defences=channel.defences[:at])
    return channel


def _below_the_sent(arrived: Params) -> StandIn:
    """Top-k also says that every entry it left out is smaller than those it sent."""
    is_sent = {name: tensor != 0 for name, tensor in arrived.items()}
    least = {n: float(t[is_sent[n]].abs().min()) for n, t in arrived.items() if t.any()}
    overall = min(least.values(), default=0.0)
    return lambda sent: {
        name: torch.where(is_sent[name], tensor, softshrink(tensor, least.get(name, overall)))
        for name, tensor in sent.items()
    }
