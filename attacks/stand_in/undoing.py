"""Take a message back through the channel, from its last stage to its first."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.channel.channel import Channel
from harness.channel.compressor import Compressor
from harness.channel.defences import Defence
from harness.channel.messages import joined
from harness.channel.payload import fingerprint, from_bytes
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.privacy.distortion import Distortion
from meta import Params

from ..derived import Decoded, Derived, Imitated, has_stand_in, sees_update, without
from ..distortion import described
from .inverses import Inverse
from .made_up import made_up_update
from .noise import AdditiveNoise, additive_noise
from .remainder import UNKNOWN, Kind, Remainder, contradicts, measure
from .search import best_solution, solved
from .trials import (
    Layout,
    Map,
    Run,
    has_derivative,
    is_random,
    straight_through,
    through,
)

_PRIVATE = "its output depends on private random draws, and not as added noise, a mask or a scale"
_HIDDEN = "the message does not show the mask or the scale that it drew"
_UNSOLVED = "it is far from the identity, and no way to undo it was found"
_NEARLY_EXACT = 0.05
"""An inverse that errs by less is taken for exact but for rounding."""


class Undoing:
    """One message on its way back.

    Attributes:
        notes: A sentence on each thing that was undone or fitted.
        forwards: In this order, they take the message as it now stands to the one that arrived.
    """

    def __init__(self, observation: Observation) -> None:
        self._seen, channel = observation, observation.channel
        like = joined(observation.update, observation.extras)
        self.layout, self._like = Layout(like), like
        self._arrived = self.layout.flat(
            channel.compressor.decompress(observation.payload, like=like)
        )
        # The stages that stay, what they would decode to, and the payload if it is a new one.
        self._later: list[Defence] = []
        self._compressor: Compressor = channel.compressor
        self._message = self._arrived
        self._payload: Tensor | None = None
        self._source, self._earlier = "", channel.defences
        self.notes: list[str] = []
        self.forwards: list[Map] = []

    def result(self) -> Observation | None:
        """The observation with derived stages in place of the real ones, if any needs that."""
        seen, channel = self._seen, self._seen.channel
        stages = [stage for stage in (*channel.defences, channel.compressor) if sees_update(stage)]
        doubted = [stage for stage in stages if not self._is_as_declared(stage)]
        if not doubted:
            return None

        def is_kept(stage: Defence | Compressor) -> bool:
            # A declared mask is read off the message, whose entries may be about to move.
            needs_mask = stage.distortion().masked and not has_stand_in(stage)
            return not (needs_mask or any(stage is other for other in doubted))

        if not is_kept(channel.compressor):
            self._source = described(channel.compressor)
            run = self._later_stages()
            self._forget_later_stages()
            self._take(run)
        for at, defence in reversed(list(enumerate(channel.defences))):
            self._source, self._earlier = described(defence), channel.defences[:at]
            if sees_update(defence) and not is_kept(defence):
                self._take_defence(defence)
                self._later[:0] = without(defence, "apply", "stand_in", "decode_update")
            else:
                self._message = self.layout.lowered(defence.decode_update)(self._message)
                self._later.insert(0, defence)
        payload = seen.payload
        if self._payload is not None:
            origin = fingerprint(trainable_parameters(seen.model))
            payload, _ = Channel().send(self.layout.named(self._payload), origin=origin, seed=0)
        derived = {"defences": tuple(self._later), "compressor": self._compressor}
        return replace(seen, channel=channel.model_copy(update=derived), payload=payload)

    def _is_as_declared(self, stage: Defence | Compressor) -> bool:
        declared = stage.distortion()
        if isinstance(stage, Derived):
            return stage.is_tried
        if isinstance(stage, Compressor) and (stage.lossless or has_stand_in(stage)):
            return True
        if declared.unknown or (isinstance(stage, Defence) and stage.overrides("decode_update")):
            return False
        if not has_stand_in(stage):
            others = self._seen.channel.distortion()
            fills_zeros = others.noise or others.rounded or others.projected
            is_hidden = self._seen.clients is not None and (declared.masked or declared.scaled)
            if declared.rounded or declared.projected or is_hidden:
                return False
            if declared.masked and fills_zeros and isinstance(stage, Defence):
                return False
        is_defence = isinstance(stage, Defence)
        run = self._running(Channel(defences=[stage]) if is_defence else Channel(compressor=stage))
        with suppress(Exception):
            return not contradicts(declared, run, self.layout, self.layout.probe(self._arrived))
        return False

    def _take_defence(self, defence: Defence) -> None:
        layout = self.layout
        run, own = layout.running(defence.apply), layout.lowered(defence.stand_in)
        if not defence.overrides("decode_update"):
            self._take(run, own if has_stand_in(defence) else None)
            return
        decode, sent = layout.lowered(defence.decode_update), self._message
        self._message = decode(sent)
        if self.forwards:
            forwards = [partial(run, draw=0), *self.forwards, decode]
            self.forwards = [straight_through(partial(through, forwards))]
        if not self._loss().exact and (encode := self._encoder(run, own, decode)):
            self._decode(encode, decode, decode, Distortion())
            return
        later = self._later_stages()
        self._forget_later_stages()
        self._take(lambda vector, draw: decode(later(run(vector, draw), draw + 1)))

    def _encoder(self, run: Run, own: Map, decode: Map) -> Map | None:
        """A differentiable form of a defence that the server decodes exactly."""
        layout, probe = self.layout, self.layout.probe(self._message)
        for encode in (own, partial(run, draw=0)):
            with suppress(Exception):
                is_same = layout.error(encode(probe), run(probe, 1)) < 1e-3
                is_exact = is_same and layout.error(decode(encode(probe)), probe) < 1e-3
                if is_exact and all(has_derivative(f, layout, probe) for f in (encode, decode)):
                    return encode
        return None

    def _take(self, run: Run, own: Map | None = None) -> None:
        """Take the message back through one stage. `own` is its author's stand-in."""
        layout, probe = self.layout, self.layout.probe(self._message)
        try:
            is_drawn = is_random(run, probe)
        except Exception as error:  # A plug-in may raise anything at what it was not written for.
            obstacle = f"its code raised {type(error).__name__} for the attacker"
            self._keep(lambda vector, _: vector, UNKNOWN.distortion, own, obstacle=obstacle)
            return
        noise = None
        with suppress(Exception):
            noise = additive_noise(run, layout, probe) if is_drawn else None
        if noise is None:
            self._take_map(run, is_drawn, own)
        else:
            self._take_noise(noise)
            self._take_map(lambda vector, draw: noise.signal(vector), False, None)

    def _take_noise(self, noise: AdditiveNoise) -> None:
        if any(noise.spans):
            self._take_span(noise)
        if noise.std.any():
            std = float(noise.std.double().square().mean().sqrt())
            self._keep(
                lambda v, draw: v + noise.std * self.layout.noise(draw), Distortion(noise=std)
            )
            self.notes.append(f"It took what {self._source} adds for noise of {std:.2g}.")

    def _take_span(self, noise: AdditiveNoise) -> None:
        clean, sent = noise.cleaned, self._message
        self._message = clean(sent)
        self.notes.append(
            f"It projected away the few directions in which {self._source} is random."
        )
        if self._loss().exact:
            self._forget_later_stages()
        elif self._only_masks():
            self._message, later = self._message * noise.complete(sent != 0), self._later_stages()

            def masked(vector: Tensor, draw: int) -> Tensor:
                out = later(vector + noise.sample, draw)
                return clean(out) * noise.complete(out != 0)

            self._forget_later_stages()
            self._keep_mask(masked, Distortion(masked=True))
        else:
            drawn = sent - self._message
            # The noise's own length went into any later scaling, which leaves that free.
            free = "whole" if self._loss().scaled else None
            self._decode(lambda v: clean(v) + drawn, clean, clean, Distortion(), free_scale=free)
        update = made_up_update(self._seen, self._earlier)
        plain = None if update is None else self.layout.flat(self._like | update)
        # Softmax makes the head's rows sum to zero, so a row added to them all hides nothing.
        if (
            plain is None
            or self.layout.error(clean(noise.signal(plain)), noise.signal(plain)) > 1e-3
        ):
            self._keep(lambda vector, _: clean(vector), Distortion(projected=True), clean)

    def _take_map(self, run: Run, is_drawn: bool, own: Map | None) -> None:
        sent, is_intact, is_sum = self._message, self._loss().exact, self._seen.clients is not None
        inverse, found, left = best_solution(
            run, self.layout, sent, is_drawn=is_drawn, is_intact=is_intact, is_sum=is_sum
        )
        if inverse is None:
            self._take_remainder(run, left, is_drawn, own)
            return
        self.notes.append(f"It undid the public map of {self._source}.")
        self._message, is_sent = found, inverse.sources(sent != 0)
        forward, back = inverse.linearised(found)
        self.forwards.insert(0, forward)
        is_clear = is_drawn or left.kind is Kind.EXACT
        if is_intact and (is_clear or (left.kind is Kind.READABLE and not is_sum)):
            self._forget_later_stages()
        elif is_intact and left.error < _NEARLY_EXACT:
            self._forget_later_stages()
            self._keep(lambda vector, _: vector, Distortion(rounded=True))
            return
        elif left.kind is Kind.EXACT and is_sent is not None and self._only_masks():
            self._move_mask(run, inverse, is_sent)
        elif is_clear:
            self._wrap(forward, back, inverse, sent, Distortion())
        else:
            forward = straight_through(partial(run, draw=0), forward)
            self._wrap(forward, back, inverse, sent, Distortion(rounded=True))
            return
        self._take_remainder(partial(solved, inverse, run), left, is_drawn, None)

    def _wrap(
        self, forward: Map, back: Map, inverse: Inverse, sent: Tensor, lost: Distortion
    ) -> None:
        """Keep a public map in the channel, and decode it after the stages that follow it."""
        offset = forward(torch.zeros_like(sent)).nan_to_num()
        shift, loss = torch.zeros_like(sent), self._loss()
        if offset.any() and (loss.scaled or loss.projected):
            # They changed a public offset too, so less than all of it is in the message.
            payload = from_bytes(self._seen.payload)[0] if self._payload is None else {}
            later = self._later_channel().stand_in(
                {n: t.to(sent.device) for n, t in payload.items()}
            )
            shift = inverse.solve(self.layout.lowered(later)(offset))
        self._message = found = self._message - shift
        self._decode(
            forward, lambda v: inverse.solve(v) - shift, lambda v: found + back(v - sent), lost
        )

    def _move_mask(self, run: Run, inverse: Inverse, is_sent: Tensor) -> None:
        """A mask after a map that works entry by entry is also a mask before it."""
        later = self._later_stages()

        def masked(vector: Tensor, draw: int) -> Tensor:
            out = later(run(vector, draw), draw + 1)
            return inverse.solve(out) * inverse.sources(out != 0)

        self._message = self._message * is_sent
        left = measure(masked, self.layout, self.layout.probe(self._message), False)
        self._forget_later_stages()
        self._keep_mask(
            masked, Distortion(masked=True, keeps_largest=left.distortion.keeps_largest)
        )

    def _take_remainder(self, run: Run, left: Remainder, is_drawn: bool, own: Map | None) -> None:
        declared, loss = left.distortion, self._loss()
        if left.kind is Kind.EXACT:
            return
        if left.kind is Kind.READABLE:
            keeps_zeros = not (loss.noise or loss.rounded or loss.projected or loss.unknown)
            is_shown = self._seen.clients is None and (keeps_zeros or not declared.masked)
            if is_shown and (is_drawn or loss.exact or not declared.scaled):
                self._fit(run, left, is_drawn)
                return
        if not is_drawn:
            obstacle = _UNSOLVED if left.kind is Kind.UNKNOWN else None
            self._keep(run, declared, self._differentiable(run, left, own), obstacle=obstacle)
        elif left.kind is Kind.NEAR:
            self._keep(run, declared, free_scale="whole" if declared.scaled else None)
            self.notes.append(f"It took what {self._source} does for noise.")
        else:
            obstacle = _PRIVATE if left.kind is Kind.UNKNOWN else _HIDDEN
            self._keep(run, UNKNOWN.distortion, own, obstacle=obstacle)

    def _differentiable(self, run: Run, left: Remainder, own: Map | None) -> Map | None:
        layout, function = self.layout, partial(run, draw=0)
        probe = layout.probe(self._message)
        if own is not None:
            with suppress(Exception):
                if layout.error(own(probe), function(probe)) < 0.5:
                    return own
        if has_derivative(function, layout, probe):
            self.notes.append(f"It differentiated through the code of {self._source}.")
            return function
        if left.gains is None:
            return own
        self.notes.append(
            f"It ran the code of {self._source}, and differentiated straight through."
        )
        return straight_through(function, partial(torch.mul, layout.spread(left.gains)))

    def _fit(self, run: Run, left: Remainder, is_drawn: bool) -> None:
        """Leave a mask to be read off the message, and a scale to be fitted to it."""
        layout, declared = self.layout, left.distortion
        free = {"free_scale": "each" if left.scales_apart else "whole"} if declared.scaled else {}
        if declared.scaled:
            self.notes.append(f"It fitted the scale that {self._source} leaves free.")
        if declared.scaled and is_drawn:
            if self._loss().exact and left.gains is not None:
                gains = layout.spread(
                    left.gains if left.scales_apart else left.gains.median().expand_as(left.gains)
                )
                self._message = self._message / gains
                self.forwards.insert(0, partial(torch.mul, gains))
                self._forget_later_stages()
            run = partial(_at_length, layout, run, self._message, left.scales_apart)
        if declared.masked:
            self.notes.append(f"It read the mask of {self._source} off the message.")
            self._keep_mask(run, declared, **free)
        else:
            self._keep(run, declared, **free)

    def _keep(
        self, run: Run, declared: Distortion, imitation: Map | None = None, **more: Any
    ) -> None:
        more |= {"source": self._source, "code": self.layout.applying(run), "declared": declared}
        if imitation is None:
            self._later.insert(0, Derived(**more))
        else:
            self._later.insert(0, Imitated(imitation=self.layout.lifted(imitation), **more))

    def _keep_mask(self, run: Run, declared: Distortion, **more: Any) -> None:
        self._keep(run, declared, partial(torch.mul, self._message != 0), **more)

    def _decode(
        self, forward: Map, solve: Map, solve_nearby: Map, declared: Distortion, **more: Any
    ) -> None:
        lifted = self.layout.lifted
        stage = Decoded(
            source=self._source,
            code=self.layout.applying(lambda vector, _: forward(vector)),
            declared=declared,
            imitation=lifted(forward),
            decode=lifted(solve),
            decode_nearby=lifted(solve_nearby),
            **more,
        )
        self._later.insert(0, stage)

    def _later_channel(self) -> Channel:
        return Channel(defences=list(filter(sees_update, self._later)), compressor=self._compressor)

    def _later_stages(self) -> Run:
        return self._running(self._later_channel())

    def _loss(self) -> Distortion:
        """What the stages that stay do to the message as it now stands."""
        return self._later_channel().distortion()

    def _only_masks(self) -> bool:
        loss = replace(self._loss(), keeps_largest=False)
        return loss == Distortion(masked=True) and self._seen.clients is None

    def _forget_later_stages(self) -> None:
        """The message as it now stands becomes the payload."""
        rests = (without(d, "apply", "stand_in", "decode_update") for d in self._later)
        self._later = [rest for some in rests for rest in some]
        self._compressor, self._payload = Channel().compressor, self._message

    def _running(self, channel: Channel) -> Run:
        def apply(update: Params, generator: torch.Generator) -> Params:
            seed = int(torch.randint(2**62, (), generator=generator))
            return channel.receive(
                channel.send(update, origin="", seed=seed)[0], origin="", like=self._like
            )

        return self.layout.running(apply)


def _at_length(
    layout: Layout, run: Run, message: Tensor, is_apart: bool, vector: Tensor, draw: int
) -> Tensor:
    """The draw that would have given the message's length, so that rehearsals resemble it."""
    out = run(vector, draw)
    if not is_apart:
        return out * (message.norm() / out.norm().clamp(min=1e-30))
    return out * layout.spread(layout.norms(message) / layout.norms(out).clamp(min=1e-30))
