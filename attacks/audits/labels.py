"""Can the server tell which classes the client holds?"""

from functools import reduce

import numpy as np
from scipy.stats import dirichlet_multinomial
from torch import Tensor

from ..modality import NotApplicableError
from .audit import AUDITS, Audit, Case, Finding, Series

_DRAWS = 9999
_CONCENTRATIONS = np.geomspace(1e6, 1e-2, 33)
"""Of a Dirichlet around the public shares: from clients that are all alike to one class each."""


@AUDITS.register("labels")
class Labels(Audit):
    """The share of the labels that the reconstruction holds, in any order, beside chance.

    Chance is what the same guess would get against labels drawn by the public shares of the
    classes, or evenly where those are not known, for a client that is as skewed as this one. A
    message is broken from half way between chance and all.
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

        named, counts = np.unique(found.numpy(), return_counts=True)
        hits = np.minimum(held[named], counts).sum()
        draws = _clients_like(held, shares, named)
        lucky = np.minimum(draws, counts).sum(1)
        figure, chance = float(hits / len(true)), float(lucky.mean() / len(true))
        # The truth counts as one more draw, so that no result is impossible by luck.
        outcomes = np.append(lucky, hits)
        chances = np.bincount(outcomes.max() - outcomes) / len(outcomes)
        details = {"misses": int(outcomes.max() - hits), "chances_of_misses": chances.tolist()}
        return Finding(figure, chance, figure > (1 + chance) / 2, details=details)

    def leaks(self, series: Series) -> bool:
        """Whether luck would seldom miss so few labels, over all the messages together."""
        details = [finding.details for finding in series.findings]
        chances = reduce(np.convolve, (np.array(own["chances_of_misses"]) for own in details))
        return bool(chances[: sum(own["misses"] for own in details) + 1].sum() < series.luck)


def _clients_like(held: np.ndarray, shares: np.ndarray, named: np.ndarray) -> np.ndarray:
    """Counts of the classes `named`, in made-up clients with the size and the skew of `held`.

    Against independent labels, a blind guess of one class would look impossible whenever it named
    the class of a client that holds just one.
    """
    shares, size = shares / shares.sum() + 1e-9, held.sum()
    fits = [dirichlet_multinomial.logpmf(held, c * shares, size) for c in _CONCENTRATIONS]
    # The classes that the guess does not name are drawn as one.
    odds = np.append(shares[named], max(1 - shares[named].sum(), 1e-9))
    rng = np.random.default_rng(0)
    mixes = rng.dirichlet(_CONCENTRATIONS[np.argmax(fits)] * odds, _DRAWS)
    return rng.multinomial(size, mixes * (1 - 1e-12))[:, :-1]


def _classes(labels: Tensor) -> Tensor:
    """Class numbers, from those or from scores. Unknown and ignored ones are left out."""
    rows = labels.detach().cpu().reshape(len(labels), labels.shape[1:].numel())
    numbers = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].double().round().long()
    return numbers[numbers >= 0]
