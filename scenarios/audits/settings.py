"""What decides an attack and its scores."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from attacks.attack import ATTACKS, Attack
from attacks.images.perceptual import perceptual_metric
from harness.channel.channel import Channel
from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.plugins import defining_files
from harness.core.registry import Component, SettingError

from ..runs.provenance import code_hashes


class AuditSettings(Component):
    """The settings of `audit`."""

    method: Annotated[Attack, ATTACKS.field()] | None = None
    seconds: PositiveFloat | None = None
    seed: NonNegativeInt = 0
    naive: bool = False
    lpips: bool = False
    device: str = "cpu"
    clock: Literal["wall", "cpu"] = Field("wall", exclude_if=lambda clock: clock == "wall")

    def check(self) -> None:
        if self.clock == "cpu" and self.seconds is None:
            raise SettingError("clock", "a fixed amount of work has no seconds to count.")
        usable_device(self.device)
        if self.lpips:
            perceptual_metric()

    def of_attack(self, naive: bool) -> dict[str, Any]:
        """Those that decide what an attack finds."""
        settings = self.model_dump(mode="json", include={"method", "seconds", "seed", "clock"})
        if files := defining_files(self.method):
            settings["code_sha256"] = code_hashes(files)
        return settings | {"naive": naive}


def check_has_channel(channel: Channel) -> None:
    if channel.compressor.lossless and not channel.defences:
        raise InputError("naive: the channel is dense and undefended, so there is none to ignore.")
