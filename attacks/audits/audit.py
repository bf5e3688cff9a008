"""The seam for one question put to messages."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from harness.core.registry import Component, Registry
from harness.observation import Observation
from meta import Params

from ..attack import Reconstruction
from ..modality import LUCK, Modality, Scores


@dataclass(frozen=True, eq=False)
class Case:
    """All that `Audit.score` knows of one message, once every attack on it is over.

    Attributes:
        truth: The private `inputs` and `labels`, as `Examples.truth` returns them, and public
            knowledge under the prefix `public/`.
        classes: How many classes the data has.
        modality: The rules for this kind of data.
        labels_granted: Whether the attacker was told the labels.
        guess: What this audit's own `guess` or `answer` returned.
        found: The message's reconstruction, or None where no attack applies.
        scores: The scores of that reconstruction.
    """

    truth: Params
    classes: int
    modality: Modality
    labels_granted: bool = False
    guess: Any = None
    found: Reconstruction | None = None
    scores: Scores | None = None


@dataclass(frozen=True)
class Finding:
    """An audit's answer for one message.

    Attributes:
        figure: How much leaked. Higher is more.
        baseline: The same for an attacker with no update.
        broken: Whether the figure is clearly above it.
        caveat: A sentence on why a leak may have been missed. It rules out "resisted".
        details: JSON values, such as those that `Audit.leaks` needs.
    """

    figure: float
    baseline: float
    broken: bool
    caveat: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Series:
    """The messages behind one verdict, as `Audit.leaks` gets them.

    Attributes:
        findings: The audit's finding for each message.
        scores: The scores of each message's reconstruction.
        classes: How many classes the data has.
        modality: The rules for this kind of data.
        luck: How often these may be called a leak by chance. It is lower where a verdict rests on
            several attacks or several kinds of message.
    """

    findings: list[Finding]
    scores: list[Scores]
    classes: int
    modality: Modality
    luck: float = LUCK


class Audit(Component):
    """One question about what a message leaks, such as its labels.

    To add one, subclass this and register it with `@attacks.AUDITS.register("name")`. It is then
    put to every message, with its default settings. Write `score`, which sees the truth. If the
    message's reconstruction does not answer the question, also write `guess` or `answer`, which do
    not see it. Unlike a reconstruction, a guess is made again each time a run is audited.
    `metamonkey report` needs the same `--plugin` as the audit did to give its verdict.

    `guess`, `answer` and `score` raise `NotApplicableError`, with the reason, for a message that
    the question does not fit.
    """

    measure: ClassVar[str] = "Figure"
    """The title of its figure."""

    def guess(self, observation: Observation, seed: int) -> Any:
        """The attacker's part, if the reconstruction does not answer the question."""
        return None

    def answer(self, observation: Observation, question: Params, seed: int) -> Any:
        """In place of `guess`, where the attacker is also shown examples to ask about.

        `question` holds the candidates and the public examples of a membership test, and is empty
        for a message that has none.
        """
        return self.guess(observation, seed)

    @classmethod
    def has_own_attack(cls) -> bool:
        """Whether it overrides `guess` or `answer`. Otherwise it reads the reconstruction."""
        return cls.guess is not Audit.guess or cls.answer is not Audit.answer

    @abstractmethod
    def score(self, case: Case) -> Finding:
        """The scorer's part, which alone sees the truth."""

    def leaks(self, series: Series) -> bool:
        """Whether more was broken than luck explains. By default, one broken message is a leak.

        For messages that say nothing, it may be true at most as often as `series.luck`.
        """
        return any(finding.broken for finding in series.findings)


AUDITS: Registry[Audit] = Registry("audit", Audit)
"""The questions that are put to every message, by name."""
