"""What every attack takes and gives."""

import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from harness.core.registry import Component, Registry
from harness.modalities.inputs import Inputs
from harness.observation import Observation

UNKNOWN_LABEL = -1
"""Stands for each label that an image attack could not find."""


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """An attack's guess at the private data.

    Attributes:
        inputs: The examples, in no particular order and in the data's own units, such as pixels in
            [0, 1].
        labels: One for each example, in the form that the client's loss takes, or -1 where unknown.
        method: The name of the attack that gave this result.
        mismatch: How far the guess's update is from the observed one, where 0 is a perfect match.
            Each kind of attack has its own measure.
        edge_index: The edges, for a graph.
        details: What else the attack found or chose, as JSON values. `details["ignored"]` lists, in
            sentences, what it was given and did not use.
        description: What kind of data this is. `invert` sets it to the Observation's `inputs`.
    """

    inputs: Tensor
    labels: Tensor
    method: str
    mismatch: float
    edge_index: Tensor | None = None
    details: dict[str, Any] = field(default_factory=dict)
    description: Inputs | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The inputs, labels and any edges, under the names that `Examples.truth` uses."""
        edges = {} if self.edge_index is None else {"edge_index": self.edge_index}
        return {"inputs": self.inputs, "labels": self.labels, **edges}

    def to(self, device: str | torch.device) -> "Reconstruction":
        """With its tensors on `device`."""
        moved: dict[str, Any] = {name: t.to(device) for name, t in self.tensors().items()}
        return replace(self, **moved)


class Budget:
    """The time that an attack may take, and where it reports the fraction of its work that is done.

    Args:
        seconds: None asks for a fixed amount of work.
        progress: Called with that fraction.
        clock: Wall time by default. `time.process_time` discounts other load on the machine.
    """

    def __init__(
        self,
        seconds: float | None,
        progress: Callable[[float], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.seconds = seconds
        self.clock = clock
        self._start = clock()
        self._progress = progress

    def elapsed(self) -> float:
        return self.clock() - self._start

    def report(self, fraction: float) -> None:
        if self._progress is not None:
            self._progress(min(fraction, 1.0))


class Attack(Component):
    """A way to rebuild data. It sees its Observation and nothing else.

    To add one, subclass this, declare its settings as annotated fields, write `run`, and register
    it with `@attacks.ATTACKS.register("name")`. `invert` first undoes what is public in the
    client's defences. Give your attack a setting `channel_aware = False` to get the message as it
    arrived.
    """

    @abstractmethod
    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        """Guess the examples behind a message, and leave the Observation as it is.

        Args:
            observation: All that the attacker knows.
            budget: Its `seconds` are the time allowed, or None to ask for a fixed amount of work.
                Its `elapsed()` is the time used, and `report(fraction)` shows progress.
            seed: The source of all the attack's randomness.
        """


ATTACKS: Registry[Attack] = Registry("attack", Attack)
"""The attacks by name, as `invert(method=...)` takes them."""
