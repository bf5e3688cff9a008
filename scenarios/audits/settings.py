"""What decides an attack and its scores."""

from typing import Annotated, Any

from pydantic import NonNegativeInt, PositiveFloat

from attacks.attack import ATTACKS, Attack
from attacks.images.perceptual import perceptual_metric
from harness.channel.channel import Channel
from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.plugins import defining_files
from harness.core.registry import Component

from ..runs.provenance import code_hashes


class AuditSettings(Component):
    """The settings of `audit`."""

    method: Annotated[Attack, ATTACKS.field()] | None = None
    seconds: PositiveFloat | None = None
    seed: NonNegativeInt = 0
    naive: bool = False
    lpips: bool = False
    device: str = "cpu"

    def check(self) -> None:
        usable_device(self.device)
        if self.lpips:
            perceptual_metric()

    def of_attack(self, naive: bool) -> dict[str, Any]:
        """Those that decide what an attack finds."""
        settings = self.model_dump(mode="json", include={"method", "seconds", "seed"})
        if files := defining_files(self.method):
            settings["code_sha256"] = code_hashes(files)
        return settings | {"naive": naive}


def check_has_channel(channel: Channel) -> None:
    if channel.compressor.lossless and not channel.defences:
        raise InputError("naive: the channel is dense and undefended, so there is none to ignore.")
