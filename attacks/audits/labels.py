"""Can the server tell which classes the client holds?"""

import numpy as np
from scipy.stats import dirichlet_multinomial
from torch import Tensor

from ..modality import NotApplicableError
from .audit import AUDITS, Audit, Case, Finding, Series

_DRAWS = 9999
_CONCENTRATIONS = np.geomspace(1e6, 1e-2, 33)
"""Of a Dirichlet around the public shares: from clients that are all alike to one class each."""
_NEVER = 1e-9

Counts = dict[str, list[float]]


@AUDITS.register("labels")
class Labels(Audit):
    """Can the server tell which classes the client holds?

    The figure is the share of the labels that the reconstruction holds, in any order. The baseline
    is what the same guess would get against random labels. Those follow the public shares of the
    classes, or even shares where none are known, and are as skewed as the client's own. Otherwise a
    blind guess of one class would look like skill whenever the client held only that class.

    A message is broken if the figure is over half way from the baseline to 1. Messages leak if luck
    would seldom find so many labels in all of them together, even where none is broken. The audit
    does not apply to granted labels, or to real-valued, multi-label and next-token targets.
    """

    measure = "Share of labels found"

    def score(self, case: Case) -> Finding:
        if case.labels_granted:
            raise NotApplicableError("The labels were granted, so the attacker had none to find.")
        if case.found is None:
            raise NotApplicableError("Labels are read with a reconstruction, and there is none.")
        true, found = case.truth["labels"], case.found.labels
        if true.is_floating_point() or true.dim() != 1:
            raise NotApplicableError("The labels audit counts classes, and these targets are not.")
        true, found = _classes(true), _classes(found)
        classes = max(case.classes, 2, *(int(t.max()) + 1 for t in (true, found) if len(t)))
        held, shares = np.bincount(true.numpy(), minlength=classes), np.full(classes, 1 / classes)
        if (public := case.truth.get("public/class_shares")) is not None:
            known = np.pad(public.double().numpy(), (0, classes))[:classes]
            # A small public set may lack a class that the client holds.
            shares = np.where(known > 0, known, shares * (held > 0))

        guessed = np.bincount(found.numpy(), minlength=classes)
        # The classes that neither side has are drawn as one.
        is_used, shares = held + guessed > 0, shares / shares.sum()
        details = {
            "held": [*held[is_used].tolist(), 0],
            "guessed": [*guessed[is_used].tolist(), 0],
            "shares": [*shares[is_used].tolist(), float(shares[~is_used].sum())],
        }
        lucky = _lucky_hits(details, _concentration([details]), np.random.default_rng(0))
        figure, chance = _hits(details) / len(true), float(lucky.mean() / len(true))
        return Finding(figure, chance, figure > (1 + chance) / 2, details=details)

    def leaks(self, series: Series) -> bool:
        """Whether luck would seldom find so many labels, over all the messages together.

        Against independent labels, a blind guess of one class would look impossible whenever it
        named the class of a client that holds just one. So skewed clients are tried too.
        """
        messages = [finding.details for finding in series.findings if "held" in finding.details]
        hits, rng = sum(map(_hits, messages)), np.random.default_rng(0)

        def chance(concentration: float) -> float:
            lucky = sum(_lucky_hits(message, concentration, rng) for message in messages)
            return (1 + int(np.sum(lucky >= hits))) / (1 + _DRAWS)

        if not messages or chance(_CONCENTRATIONS[0]) >= series.luck:
            return False
        return chance(_concentration(messages)) < series.luck


def _hits(message: Counts) -> int:
    return int(np.minimum(message["held"], message["guessed"]).sum())


def _concentration(messages: list[Counts]) -> float:
    """The likeliest for these clients' labels."""

    def likelihoods(message: Counts) -> np.ndarray:
        alphas = _CONCENTRATIONS[:, None] * (np.array(message["shares"]) + _NEVER)
        return dirichlet_multinomial.logpmf(message["held"], alphas, sum(message["held"]))

    return float(_CONCENTRATIONS[np.argmax(sum(map(likelihoods, messages)))])


def _lucky_hits(message: Counts, concentration: float, rng: np.random.Generator) -> np.ndarray:
    """What the same guess finds in each of many made-up clients."""
    mixes = rng.dirichlet(concentration * (np.array(message["shares"]) + _NEVER), _DRAWS)
    clients = rng.multinomial(int(sum(message["held"])), mixes * (1 - 1e-12))
    return np.minimum(clients, message["guessed"]).sum(1)


def _classes(labels: Tensor) -> Tensor:
    """Class numbers, from those or from scores. Unknown and ignored ones are left out."""
    rows = labels.detach().cpu().reshape(len(labels), labels.shape[1:].numel())
    numbers = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].double().round().long()
    return numbers[numbers >= 0]
