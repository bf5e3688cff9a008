"""The seam for what a membership test must know of one kind of data."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.inputs import Inputs
from harness.models.copying import copy_model
from harness.observation import Observation
from meta import Params

from ..replay import without_randomness
from .shown import Shown, as_tensor
from .whitening import WhitenedUpdate


@dataclass(frozen=True, eq=False)
class Answer:
    """What the attacker makes of the candidates.

    Attributes:
        scores: Higher for a member.
        used: The names of the update's tensors that they rest on.
        links: Where the data has edges and they were asked for, a score for each two candidates.
    """

    scores: Tensor
    used: frozenset[str]
    links: Tensor | None = None


class Kind:
    """This one suits examples that are tensors which the model takes as they are, such as rows."""

    def __init__(self, observation: Observation) -> None:
        self.observation = observation
        self._like = next(iter(observation.update.values()))
        example = observation.inputs.placeholder()
        self._takes_whole_numbers = isinstance(example, Tensor) and not example.is_floating_point()

    def shown(self, pair: Any, what: str) -> Shown:
        """From the `(inputs, targets)` that the caller gave as `what`."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{what} must be a pair (inputs, targets).")
        return self._shown(self.checked(pair[0], f"The inputs of {what}"), pair[1], self.feed, what)

    def pair_of(self, stored: Params) -> tuple[Any, Tensor]:
        """The `(inputs, targets)` of examples that a run stored."""
        return stored["inputs"], stored["labels"]

    def checked(self, inputs: Any, what: str) -> Tensor:
        rows, shape = as_tensor(inputs, what), self.observation.inputs.example_shape
        if rows.shape[1:] != shape:
            wanted = ", ".join(map(str, shape))
            raise InputError(
                f"{what} must have the shape (count, {wanted}), not {tuple(rows.shape)}."
            )
        return rows

    def feed(self, rows: Tensor) -> Any:
        return rows.to(self._like.device if self._takes_whole_numbers else self._like)

    def model(self) -> nn.Module:
        """A copy of the client's, without randomness, that takes what `feed` gives."""
        return without_randomness(copy_model(self.observation.model))

    def answer(self, candidates: Shown, public: Shown, with_links: bool) -> Answer:
        whitened = WhitenedUpdate(self.observation, self.model(), public)
        return Answer(whitened.scores(candidates), frozenset(whitened.layers.used))

    def _shown(self, rows: Tensor, targets: Any, feed: Any, what: str) -> Shown:
        targets = as_tensor(targets, f"The targets of {what}")
        if len(targets) != len(rows):
            raise InputError(f"{what} has {len(rows):,} inputs and {len(targets):,} targets.")
        if not targets.is_floating_point() and targets.dim() == 1:
            targets = targets.long()
        return Shown(rows, targets, feed, self._like.device, torch.arange(len(rows)))


@singledispatch
def kind_of(inputs: Inputs) -> type[Kind]:
    """A modality registers its `Kind` here, for the class of its `Inputs`."""
    return Kind
