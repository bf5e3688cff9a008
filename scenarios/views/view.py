"""The seam for showing one kind of data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor

from attacks import Reconstruction
from attacks.modality import Scores as Scores
from harness.core.registry import Component, Registry
from meta import Params

from .formats import MISSING, number
from .passages import Passages
from .table import Table

Cell = Callable[[Scores], str]
"""Shows one column of an attack's scores, any of which may be missing."""

_LONGEST_TARGET = 8


@dataclass(frozen=True)
class Measure:
    """A score's title, and how a value of it is written."""

    title: str
    show: Callable[[Any], str] = number

    def beside(self, key: str, other: str = "") -> Cell:
        """A score with another in brackets, by default its baseline."""

        def cell(scores: Scores) -> str:
            own, second = scores.get(key), scores.get(other or f"baseline_{key}")
            if own is None:
                return MISSING
            return f"{self.show(own)} ({MISSING if second is None else self.show(second)})"

        return cell


@dataclass(frozen=True, eq=False)
class Comparison:
    """An attack's result, with the truth and the scores where they are at hand.

    Attributes:
        wording: What the view's `wording` returned when the attack was scored.
    """

    found: Reconstruction
    truth: Params | None = None
    scores: Scores | None = None
    class_names: Sequence[str] = ()
    wording: Any = None

    def label_text(self, label: Tensor) -> str:
        """A class's name, or a target's numbers. Nothing for an unknown label or a long target."""
        if label.dim() == 0 and not label.is_floating_point():
            names = dict(enumerate(self.class_names))
            return names.get(int(label), str(int(label))) if label >= 0 else ""
        numbers = label.flatten().tolist()
        texts = (f"{n:.0f}" if 1e3 < abs(n) < 1e9 else f"{n:.4g}" for n in numbers)
        return ", ".join(texts) if len(numbers) <= _LONGEST_TARGET else ""


@dataclass(frozen=True)
class Card:
    png: bytes
    caption: str


@dataclass(frozen=True)
class Pair:
    """One example beside its reconstruction, above some lines of text."""

    cards: list[Card]
    lines: list[str]


@dataclass(frozen=True)
class Cards:
    pairs: list[Pair]
    note: str = ""


class View(Component):
    """Register a subclass in `VIEWS`, under the name that its `Inputs` has in `INPUTS`.

    Attributes:
        heading: Of its part of a report.
        measures: By the key of each score that also comes with the prefix `baseline_`.
    """

    heading: ClassVar[str] = "What the messages leaked"
    measures: ClassVar[Mapping[str, Measure]] = {}

    def explanation(self, scores: list[Scores]) -> str:
        """How to read the table."""
        return "In brackets is the baseline: what an attacker with no update gets."

    def measure(self, key: str) -> Measure:
        """How the score called `key` is labelled and formatted."""
        return self.measures.get(key) or Measure(key.replace("_", " ").capitalize())

    def evidence(self, scores: list[Scores]) -> str:
        """A sentence on what broken messages gave away: the score that beat its baseline most."""
        pairs = [(key, own[key], own.get(f"baseline_{key}")) for own in scores for key in own]
        known = [pair for pair in pairs if all(isinstance(value, float) for value in pair[1:])]
        known = [pair for pair in known if pair[0] in self.measures or not self.measures]
        if not known:
            return ""
        key, value, baseline = max(known, key=lambda pair: pair[1] - pair[2])
        title, show = self.measure(key).title.removesuffix(" (chance)"), self.measure(key).show
        return f"{title} reached {show(value)}, against a baseline of {show(baseline)}."

    def columns(self, scores: list[Scores]) -> dict[str, Cell]:
        """Of a table with a row for each attack. An attack that was not scored has `{}`."""
        known = [key for score in scores for key in score if f"baseline_{key}" in score]
        keys = [key for key in self.measures or known if key in known]
        return {f"{self.measure(k).title} (baseline)": self.measure(k).beside(k) for k in keys}

    def summary(self, scores: list[Scores]) -> Scores:
        """Means of the figures that every attack has, so that none is averaged away."""
        shared = [key for key in scores[0] if all(isinstance(s.get(key), float) for s in scores)]
        return {key: fmean(score[key] for score in scores) for key in shared}

    def picture(self, compared: Comparison) -> bytes | None:
        """A PNG, which is stored as `comparison.png`."""
        return None

    def wording(self, compared: Comparison) -> dict[str, Any] | None:
        """JSON values that `cards` needs and the run lacks, such as a tokenizer's spellings.

        They are stored as `comparison.json`, so that a report can be drawn again without them.
        """
        return None

    def cards(self, compared: Comparison) -> Cards | Table | Passages | None:
        """What a report shows of one attack. With None, it shows the picture."""
        return None


VIEWS: Registry[View] = Registry("view", View, built_in="scenarios.views.built_in")
"""How reports show each kind of data, by the name of its modality."""


def view_named(modality: str) -> View:
    return VIEWS.build(modality) if modality in VIEWS else View()
