"""update -> defences in order -> add residual -> compress -> bytes -> decompress -> decode."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

from meta import Params

from ..core.devices import on_cpu
from ..core.randomness import torch_stream
from ..core.registry import Component
from ..models.state import check_real
from ..privacy.distortion import Distortion
from .compressor import COMPRESSORS, Compressor, StandIn
from .compressors.dense import Dense
from .defences import DEFENCES, Defence
from .payload import PayloadError, from_bytes, to_bytes


class Channel(Component):
    """The way from a client's update to the server.

    The update passes through the defences, gains any residual, and is compressed into bytes. The
    server checks and decompresses those bytes, and undoes what is public in the defences. An empty
    `Channel()` sends updates as they are.

    Args:
        compressor: A compressor, its name, or a table with its name and settings.
        error_feedback: The client keeps what compression lost, the *residual*, and adds it to its
            next update. It is refused where the residual would diverge: for `quantize` with one
            bit, and for an unbiased `randk` with a ratio of 0.5 or less.
        defences: Applied in order, before compression.
    """

    compressor: Annotated[Compressor, COMPRESSORS.field()] = Field(default_factory=Dense)
    error_feedback: bool = False
    defences: tuple[Annotated[Defence, DEFENCES.field()], ...] = ()

    @model_validator(mode="after")
    def _feedback_can_work(self) -> Self:
        if self.error_feedback:
            self.compressor.check_error_feedback()
        return self

    @property
    def is_dense(self) -> bool:
        """Whether a payload is the update's own tensors, and the client keeps nothing."""
        return type(self.compressor) is Dense and not (self.defences or self.error_feedback)

    def send(
        self, update: Params, *, origin: str, seed: int, residual: Params | None = None
    ) -> tuple[bytes, Params | None]:
        """The bytes that travel, and the residual that the client keeps for its next message.

        The defences and the compressor run on the CPU, so that a seed gives one result everywhere.

        Args:
            update: Starting weights minus final weights.
            origin: The fingerprint of the starting weights.
            seed: The client's secret for this message. It fixes any noise. Outside a simulation,
                pass one of 128 random bits or more: the noise of a shorter one can be guessed.
            residual: What the last call returned.
        """
        if not self.distortion().exact:
            check_real(update)
        update = {name: tensor.cpu() for name, tensor in update.items()}
        for position, defence in enumerate(self.defences):
            update = defence.apply(update, torch_stream(seed, "defence", position))
        if residual is not None:
            update = {name: t + residual[name].cpu() for name, t in update.items()}
        payload = self.compressor.compress(update, torch_stream(seed, "compression"))
        data = to_bytes(payload, origin=origin)
        if not self.error_feedback:
            return data, None
        sent = self.compressor.decompress(payload, like=update)
        return data, {name: tensor - sent[name] for name, tensor in update.items()}

    def receive(self, data: bytes, *, origin: str, like: Mapping[str, Tensor]) -> Params:
        """The update in `data`, which must be for the weights `like`, of fingerprint `origin`."""
        payload, header = from_bytes(data)
        update = self.compressor.decompress(payload, like=like)
        if header.get("origin") != origin:
            raise PayloadError(
                "This update was made from other weights than the ones it is paired with. "
                "Are they another round's?"
            )
        return self._decoded(update)

    def distortion(self) -> Distortion:
        """What the defences and the compressor declare, together."""
        stages = (*self.defences, self.compressor)
        whole = reduce(Distortion.then, (stage.distortion() for stage in stages))
        if whole.masked and any(defence.overrides("decode_update") for defence in self.defences):
            # Decoding spreads the missing entries over all the others.
            return replace(whole, masked=False, keeps_largest=False, projected=True)
        return whole

    def stand_in(self, payload: Params) -> StandIn:
        """A differentiable imitation of this channel, for the message that carried `payload`."""
        compress = self.compressor.stand_in(payload)

        def imitate(update: Params) -> Params:
            for defence in self.defences:
                update = defence.stand_in(update)
            return self._decoded(compress(update))

        return imitate

    def _decoded(self, update: Params) -> Params:
        for defence in reversed(self.defences):
            if defence.overrides("decode_update"):
                update = on_cpu(defence.decode_update)(update)
        return update
