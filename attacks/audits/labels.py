"""Can the server tell which classes the client holds?"""

from functools import reduce

import numpy as np
from torch import Tensor

from ..modality import NotApplicableError
from .audit import AUDITS, Audit, Case, Finding, Series

_DRAWS = 9999


@AUDITS.register("labels")
class Labels(Audit):
    """The share of the labels that the reconstruction holds, in any order, beside chance.

    Chance is what the same guess would get against labels drawn by the public shares of the
    classes, or evenly where those are not known. A message is broken from half way between chance
    and all.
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
        shares = np.full(classes, 1 / classes)
        if (public := case.truth.get("public/class_shares")) is not None:
            shares = np.pad(public.double().numpy(), (0, classes))

        named, counts = np.unique(found.numpy(), return_counts=True)
        hits = np.minimum(np.bincount(true.numpy(), minlength=classes)[named], counts).sum()
        # The classes that the guess does not name are drawn as one.
        odds = np.append(shares[named] / shares.sum() * (1 - 1e-12), 0)
        draws = np.random.default_rng(0).multinomial(len(true), odds, _DRAWS)
        lucky = np.minimum(draws[:, :-1], counts).sum(1)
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


def _classes(labels: Tensor) -> Tensor:
    """Class numbers, from those or from scores. Unknown and ignored ones are left out."""
    rows = labels.detach().cpu().reshape(len(labels), labels.shape[1:].numel())
    numbers = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].double().round().long()
    return numbers[numbers >= 0]
