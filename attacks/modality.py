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
    """The names of the scores that stand for leakage in reports. Higher means that more leaked.

    Attributes:
        main: The key of a message's mean score, such as "psnr". The scores must also hold it with
            the prefix `baseline_`.
        worst: The key of the score of the example that leaked most.
        second: The key of another mean score, which has a baseline too.
    """

    main: str
    worst: str
    second: str


class Modality(Component):
    """How one kind of data is attacked and scored, and when it counts as leaked.

    To audit a kind of data of your own, register a subclass in `MODALITIES`, under the name that
    its `Inputs` class is registered by. A `scenarios.View` under the same name draws it in reports.

    For data that can be rebuilt, set `leakage` and write `attack`, `score` and `is_broken`. For
    other data, only set `no_reconstruction`. A defence can be said to resist only if
    `scale_invariant` is set and `examples` works.

    Attributes:
        leakage: Which of the scores a report shows.
        scale_invariant: The name in `ATTACKS` of an attack that goes by the update's direction
            alone.
        never_resists: A sentence on why a failure says nothing, where the attacks are too weak for
            any verdict to be "resisted". It goes with every verdict that finds no leak.
        no_reconstruction: The reason why no attack rebuilds this kind of data.
    """

    leakage: ClassVar[Leakage]
    scale_invariant: ClassVar[str | None] = None
    never_resists: ClassVar[str | None] = None
    no_reconstruction: ClassVar[str] = "no attack is registered for this kind of data."

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        """Run the strongest attack that applies. The arguments are those of `Attack.run`."""
        raise NotApplicableError(f"Reconstruction does not apply: {self.no_reconstruction}")

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        """JSON values, with `label_accuracy` where the labels are classes.

        `truth` is what `Examples.truth` returns, and `LoadedData.public_knowledge` under the prefix
        `public/`. `found.description` is the `Inputs` that the attacker was given.
        """
        raise NotApplicableError("Reconstructions of this kind of data cannot be scored.")

    def score_with_lpips(self, found: Reconstruction, truth: Params) -> Scores:
        """The same as `score`, with the perceptual distance LPIPS. It applies only to images."""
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
        """`truth` without public copies of the private examples, which a dataset may hold."""
        return truth


MODALITIES: Registry[Modality] = Registry("modality", Modality)
"""For each kind of data, by name, how it is attacked and scored."""


def modality_name(inputs: Inputs) -> str:
    """The name in `INPUTS` of its class, or else of the nearest one that it extends."""
    names = {INPUTS[name]: name for name in INPUTS}
    lineage = type(inputs).__mro__
    return next((names[cls] for cls in lineage if cls in names), lineage[0].__qualname__)


def modality_named(name: str) -> Modality:
    return MODALITIES.build(name) if name in MODALITIES else Modality()
