"""The seam for one kind of data: how it is attacked and scored, and when it counts as leaked."""

from dataclasses import dataclass
from typing import Any, ClassVar

from harness.core.errors import InputError
from harness.core.registry import Component, Registry
from harness.modalities.examples import Examples
from harness.modalities.inputs import INPUTS, Inputs
from harness.observation import Observation
from meta import Params

from .attack import Budget, Reconstruction
from .layers.domain import domain_of

Scores = dict[str, Any]

LUCK = 0.01
"""The most often that a verdict may call messages a leak when they say nothing."""


class NotApplicableError(InputError):
    """A question cannot be put to this message. That says nothing of its privacy."""


@dataclass(frozen=True)
class Leakage:
    """Which scores stand for leakage. Higher means that more leaked.

    Attributes:
        main: A message's mean. The scores also hold it with the prefix `baseline_`.
        worst: Its example that leaked most.
        second: Another mean, with a baseline too.
    """

    main: str
    worst: str
    second: str


class Modality(Component):
    """Register a subclass in `MODALITIES`, under the name that its `Inputs` has in `INPUTS`.

    Data that can be rebuilt sets `leakage` and writes `attack`, `score` and `is_broken`. Other data
    only says why not, in `no_reconstruction`. A defence can be said to resist only where there are
    also `scale_invariant` and `examples`.

    Attributes:
        scale_invariant: The name in `ATTACKS` of one that goes by the update's direction alone.
        never_resists: A sentence on why a failure says nothing, where the attacks are too weak for
            any verdict to be "resisted". It goes with every verdict that finds no leak.
    """

    leakage: ClassVar[Leakage]
    scale_invariant: ClassVar[str | None] = None
    never_resists: ClassVar[str | None] = None
    no_reconstruction: ClassVar[str] = "no attack is registered for this kind of data."

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        """The strongest attack that applies."""
        raise NotApplicableError(f"Reconstruction does not apply: {self.no_reconstruction}")

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        """JSON values, with `label_accuracy` where the labels are classes.

        `truth` is what `Examples.truth` returns, and `LoadedData.public_knowledge` under the prefix
        `public/`. `found.description` is the `Inputs` that the attacker was given.
        """
        raise NotApplicableError("Reconstructions of this kind of data cannot be scored.")

    def score_with_lpips(self, found: Reconstruction, truth: Params) -> Scores:
        raise InputError("lpips: it scores images, and these are not images.")

    def examples(self, description: Inputs, tensors: Params) -> Examples:
        """The inverse of `Examples.truth`, so that the truth and a guess can be replayed."""
        return domain_of(description).examples(tensors["inputs"], tensors["labels"])

    def labels_are_content(self, truth: Params) -> bool:
        """Whether an attacker who is granted the labels already has the examples."""
        return False

    def is_broken(self, scores: Scores) -> bool:
        """Whether a message gave away clearly more than an attacker knows without it."""
        raise NotImplementedError

    def leaks(self, messages: list[Scores], classes: int, luck: float = LUCK) -> bool:
        """Whether more was broken than an attacker with only the labels gets with chance `luck`."""
        return any(map(self.is_broken, messages))

    def blind_spot(self, messages: list[Scores]) -> str | None:
        """A sentence on why these scores could have missed a leak, if they could."""
        return None

    def without_victims_in_public(self, truth: Params) -> Params:
        """`truth` as it is stored. A dataset may hold one example in both of its splits."""
        return truth


MODALITIES: Registry[Modality] = Registry("modality", Modality)


def modality_name(inputs: Inputs) -> str:
    """The name in `INPUTS` of its class, or else of the nearest one that it extends."""
    names = {INPUTS[name]: name for name in INPUTS}
    lineage = type(inputs).__mro__
    return next((names[cls] for cls in lineage if cls in names), lineage[0].__qualname__)


def modality_named(name: str) -> Modality:
    return MODALITIES.build(name) if name in MODALITIES else Modality()
