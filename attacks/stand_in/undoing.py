"""Take a message back through the channel, from its last stage to its first."""

from contextlib import suppress
from functools import partial
from typing import cast

import torch
from torch import Tensor

from harness.channel.compressor import Compressor
from harness.channel.defences import Defence
from harness.core.devices import on_cpu
from harness.core.memory import check_memory
from harness.observation import Observation
from harness.privacy.distortion import Distortion

from ..derived import has_stand_in, sees_update, without
from ..distortion import described
from .declarations import is_as_declared
from .inverses import Inverse
from .made_up import made_up_update
from .noise import AdditiveNoise, additive_noise
from .patterns import pattern_in
from .remainder import UNKNOWN, Kind, Remainder, measure
from .rest import ON_UPDATE, Rest
from .search import best_solution, solved
from .trials import (
    Layout,
    Map,
    Run,
    first_draw,
    has_derivative,
    is_random,
    straight_through,
    through,
)

_PRIVATE = "its output depends on private random draws, and not as added noise, a mask or a scale"
_HIDDEN = "the message does not show the mask or the scale that it drew"
_UNSOLVED = "it is far from the identity, and no way to undo it was found"
_COPIES = 50
_NEARLY_EXACT = 0.05
"""An inverse that errs by less is taken for exact but for rounding."""


class Undoing:
    """One message on its way back.

    Attributes:
        rest: The stages that it has passed, as far as they stay.
        notes: A sentence on each thing that was undone or fitted.
        forwards: In this order, they take the message as it now stands to the one that arrived.
    """

    def __init__(self, observation: Observation) -> None:
        self._seen, self.rest = observation, Rest(observation)
        self.layout, self._earlier = self.rest.layout, observation.channel.defences
        self.notes: list[str] = []
        self.forwards: list[Map] = []

    def result(self) -> Observation | None:
        """The observation with derived stages in place of the real ones, if any needs that."""
        seen, channel = self._seen, self._seen.channel
        stages: list[Defence | Compressor] = [
            *filter(sees_update, channel.defences),
            channel.compressor,
        ]
        doubted = [s for s in stages if not is_as_declared(s, seen, self.layout, self.rest.message)]
        if not doubted:
            return None
        sent = self.rest.message
        check_memory(
            _COPIES * sent.numel() * sent.element_size(),
            f"Trying out {described(doubted[0])} on {sent.numel():,} weights",
            "Declare what it does with distortion(), or audit a smaller model.",
            sent.device,
        )

        def is_kept(stage: Defence | Compressor) -> bool:
            # A declared mask is read off the message, whose entries may be about to move.
            needs_mask = stage.distortion().masked and not has_stand_in(stage)
            return not (needs_mask or any(stage is other for other in doubted))

        if not is_kept(channel.compressor):
            self.rest.source = described(channel.compressor)
            run = self.rest.code()
            self.rest.drop()
            self._take(run)
        for at, defence in reversed(list(enumerate(channel.defences))):
            self.rest.source, self._earlier = described(defence), channel.defences[:at]
            if sees_update(defence) and not is_kept(defence):
                self._take_defence(defence)
                self.rest.add(*without(defence, *ON_UPDATE))
            else:
                self.rest.message = self.layout.lowered(on_cpu(defence.decode_update))(
                    self.rest.message
                )
                self.rest.add(defence)
        return self.rest.observation()

    def _take_defence(self, defence: Defence) -> None:
        layout = self.layout
        run, own = layout.running(on_cpu(defence.apply)), layout.lowered(defence.stand_in)
        if not defence.overrides("decode_update"):
            self._take(run, own if has_stand_in(defence) else None)
            return
        decode, sent = layout.lowered(on_cpu(defence.decode_update)), self.rest.message
        self.rest.message = decode(sent)
        if self.forwards:
            forwards = [first_draw(run), *self.forwards, decode]
            self.forwards = [straight_through(partial(through, forwards))]
        if not self.rest.loss.exact and (encode := self._encoder(run, own, decode)):
            self.rest.derive_decoded(encode, decode, decode, Distortion())
            return
        later = self.rest.code()
        self.rest.drop()
        self._take(lambda vector, draw: decode(later(run(vector, draw), draw + 1)))

    def _encoder(self, run: Run, own: Map, decode: Map) -> Map | None:
        """A differentiable form of a defence that the server decodes exactly."""
        layout, probe = self.layout, self.layout.probe(self.rest.message)
        for encode in (own, first_draw(run)):
            with suppress(Exception):
                is_same = layout.error(encode(probe), run(probe, 1)) < 1e-3
                is_exact = is_same and layout.error(decode(encode(probe)), probe) < 1e-3
                if is_exact and all(has_derivative(f, layout, probe) for f in (encode, decode)):
                    return encode
        return None

    def _take(self, run: Run, own: Map | None = None) -> None:
        """Take the message back through one stage. `own` is its author's stand-in."""
        layout, probe = self.layout, self.layout.probe(self.rest.message)
        try:
            is_drawn = is_random(run, probe)
        except Exception as error:  # A plug-in may raise anything at what it was not written for.
            obstacle = f"its code raised {type(error).__name__} for the attacker"
            self.rest.derive(lambda vector, _: vector, UNKNOWN.distortion, own, obstacle=obstacle)
            return
        noise = None
        with suppress(Exception):
            noise = additive_noise(run, layout, probe) if is_drawn else None
        if noise is None:
            self._take_map(run, is_drawn, own)
        else:
            spanned = [span is not None for span in noise.spans]
            self._take_noise(noise, pattern_in(run, layout, probe, spanned))
            self._take_map(lambda vector, draw: noise.signal(vector), False, None)

    def _take_noise(self, noise: AdditiveNoise, pattern: str | None) -> None:
        if any(noise.spans):
            self._take_span(noise)
        if noise.std.any():
            std = float(noise.std.double().square().mean().sqrt())
            self.rest.derive(
                lambda v, draw: v + noise.std * self.layout.noise(draw),
                Distortion(noise=std),
                obstacle=pattern and f"its noise {pattern}, so it may be possible to filter it out",
            )
            self.notes.append(f"It took what {self.rest.source} adds for noise of {std:.2g}.")

    def _take_span(self, noise: AdditiveNoise) -> None:
        clean, sent = noise.cleaned, self.rest.message
        self.rest.message = clean(sent)
        self.notes.append(
            f"It projected away the few directions in which {self.rest.source} is random."
        )
        if self.rest.loss.exact:
            self.rest.drop()
        elif self.rest.only_masks:
            self.rest.message, later = (
                self.rest.message * noise.complete(sent != 0),
                self.rest.code(),
            )

            def masked(vector: Tensor, draw: int) -> Tensor:
                out = later(vector + noise.sample, draw)
                return clean(out) * noise.complete(out != 0)

            self.rest.drop()
            self.rest.derive_mask(masked, Distortion(masked=True))
        else:
            drawn = sent - self.rest.message
            # The noise's own length went into any later scaling, which leaves that free.
            free = "whole" if self.rest.loss.scaled else None
            self.rest.derive_decoded(
                lambda v: clean(v) + drawn, clean, clean, Distortion(), free_scale=free
            )
        if not self._loses_nothing(noise):
            self.rest.derive(lambda vector, _: clean(vector), Distortion(projected=True), clean)

    def _loses_nothing(self, noise: AdditiveNoise) -> bool:
        """Softmax makes the head's rows sum to zero, so a row added to them all hides nothing."""
        if (update := made_up_update(self._seen, self._earlier)) is None:
            return False
        layout, signal = self.layout, noise.signal(self.layout.flat(update))
        allowed = 1e-3 * layout.norms(signal) + 4 * layout.eps * layout.norms(noise.sample)
        return bool((layout.norms(signal - noise.cleaned(signal)) <= allowed).all())

    def _take_map(self, run: Run, is_drawn: bool, own: Map | None) -> None:
        sent, is_intact, is_sum = (
            self.rest.message,
            self.rest.loss.exact,
            self._seen.clients is not None,
        )
        inverse, found, left = best_solution(
            run, self.layout, sent, is_drawn=is_drawn, is_intact=is_intact, is_sum=is_sum
        )
        if inverse is None:
            self._take_remainder(run, left, is_drawn, own)
            return
        self.notes.append(f"It undid the public map of {self.rest.source}.")
        self.rest.message, is_sent = found, inverse.sources(sent != 0)
        forward, back = inverse.linearised(found)
        self.forwards.insert(0, forward)
        is_clear = is_drawn or left.kind is Kind.EXACT
        if is_intact and (is_clear or (left.kind is Kind.READABLE and not is_sum)):
            self.rest.drop()
        elif is_intact and left.error < _NEARLY_EXACT:
            self.rest.drop()
            self.rest.derive(lambda vector, _: vector, Distortion(rounded=True))
            return
        elif left.kind is Kind.EXACT and is_sent is not None and self.rest.only_masks:
            self._move_mask(run, inverse, is_sent)
        elif is_clear:
            self._wrap(forward, back, inverse, sent, Distortion())
        else:
            forward = straight_through(first_draw(run), forward)
            self._wrap(forward, back, inverse, sent, Distortion(rounded=True))
            return
        self._take_remainder(partial(solved, inverse, run), left, is_drawn, None)

    def _wrap(
        self, forward: Map, back: Map, inverse: Inverse, sent: Tensor, lost: Distortion
    ) -> None:
        """Keep a public map in the channel, and decode it after the stages that follow it."""
        offset = forward(torch.zeros_like(sent)).nan_to_num()
        shift, loss = torch.zeros_like(sent), self.rest.loss
        if offset.any() and (loss.scaled or loss.projected):
            # They changed a public offset too, so less than all of it is in the message.
            shift = inverse.solve(self.rest.stand_in()(offset))
        self.rest.message = found = self.rest.message - shift
        self.rest.derive_decoded(
            forward, lambda v: inverse.solve(v) - shift, lambda v: found + back(v - sent), lost
        )

    def _move_mask(self, run: Run, inverse: Inverse, is_sent: Tensor) -> None:
        """A mask after a map that works entry by entry is also a mask before it."""
        later = self.rest.code()

        def masked(vector: Tensor, draw: int) -> Tensor:
            out = later(run(vector, draw), draw + 1)
            return inverse.solve(out) * cast(Tensor, inverse.sources(out != 0))

        self.rest.message = self.rest.message * is_sent
        left = measure(masked, self.layout, self.layout.probe(self.rest.message), False)
        self.rest.drop()
        self.rest.derive_mask(
            masked, Distortion(masked=True, keeps_largest=left.distortion.keeps_largest)
        )

    def _take_remainder(self, run: Run, left: Remainder, is_drawn: bool, own: Map | None) -> None:
        declared, loss = left.distortion, self.rest.loss
        if left.kind is Kind.EXACT:
            return
        if left.kind is Kind.READABLE:
            keeps_zeros = not (loss.noise or loss.rounded or loss.projected or loss.unknown)
            keeps_zeros &= not self.rest.message.all()
            is_shown = self._seen.clients is None and (keeps_zeros or not declared.masked)
            if is_shown and (is_drawn or loss.exact or not declared.scaled):
                self._fit(run, left, is_drawn)
                return
        if not is_drawn:
            obstacle = _UNSOLVED if left.kind is Kind.UNKNOWN else None
            self.rest.derive(run, declared, self._differentiable(run, left, own), obstacle=obstacle)
        elif left.kind is Kind.NEAR:
            self.rest.derive(run, declared, free_scale="whole" if declared.scaled else None)
            self.notes.append(f"It took what {self.rest.source} does for noise.")
        else:
            obstacle = _PRIVATE if left.kind is Kind.UNKNOWN else _HIDDEN
            self.rest.derive(run, UNKNOWN.distortion, own, obstacle=obstacle)

    def _differentiable(self, run: Run, left: Remainder, own: Map | None) -> Map | None:
        layout, function = self.layout, first_draw(run)
        probe = layout.probe(self.rest.message)
        if own is not None:
            with suppress(Exception):
                if layout.error(own(probe), function(probe)) < 0.5:
                    return own
        if has_derivative(function, layout, probe):
            self.notes.append(f"It differentiated through the code of {self.rest.source}.")
            return function
        if left.gains is None:
            return own
        self.notes.append(
            f"It ran the code of {self.rest.source}, and differentiated straight through."
        )
        return straight_through(function, partial(torch.mul, layout.spread(left.gains)))

    def _fit(self, run: Run, left: Remainder, is_drawn: bool) -> None:
        """Leave a mask to be read off the message, and a scale to be fitted to it."""
        layout, declared = self.layout, left.distortion
        free = ("each" if left.scales_apart else "whole") if declared.scaled else None
        if declared.scaled:
            self.notes.append(f"It fitted the scale that {self.rest.source} leaves free.")
        if declared.scaled and is_drawn:
            if self.rest.loss.exact and left.gains is not None:
                gains = layout.spread(left.gains) if left.scales_apart else left.gains.median()
                self.rest.message = self.rest.message / gains
                self.forwards.insert(0, partial(torch.mul, gains))
                self.rest.drop()
            run = partial(_at_length, layout, run, self.rest.message, left.scales_apart)
        if declared.masked:
            self.notes.append(f"It read the mask of {self.rest.source} off the message.")
            self.rest.derive_mask(run, declared, free_scale=free)
        else:
            self.rest.derive(run, declared, free_scale=free)


def _at_length(
    layout: Layout, run: Run, message: Tensor, is_apart: bool, vector: Tensor, draw: int
) -> Tensor:
    """The draw that would have given the message's length, so that rehearsals resemble it."""
    out = run(vector, draw)
    if not is_apart:
        return out * (message.norm() / out.norm().clamp(min=1e-30))
    return out * layout.spread(layout.norms(message) / layout.norms(out).clamp(min=1e-30))
