"""Can the server tell whether an example that it holds was among the client's?"""

from typing import Any

import numpy as np
from torch import Tensor

from harness.core.errors import InputError
from harness.core.storage import under_prefix
from harness.observation import Observation
from meta import Params

from ..membership_inference.attack import answer
from ..membership_inference.defended import within_steps
from ..membership_inference.kind import kind_of
from ..membership_inference.roc import chance_of, summary
from ..modality import NotApplicableError
from ..stand_in import unmodelled
from .audit import AUDITS, Audit, Case, Finding, Series

MEMBERSHIP = "membership"

_SURE = 1e-4
"""A study has many messages, and one that is broken keeps its defence from having resisted."""
_FEWEST_EDGES = 8
_LEAST_SHARE_USED = 0.5


@AUDITS.register(MEMBERSHIP)
class Membership(Audit):
    """Can the server tell whether an example that it holds was among the client's?

    The figure is the AUC of `attacks.membership` on members and on non-members of the same labels,
    and the baseline is 0.5. A message is broken if luck would give its AUC once in 10,000 times,
    however small the advantage. Messages leak if a rank test, over all of them or on the best one,
    finds more than luck explains.

    The finding's details have the true positive rate at 1% false positives, the ROC curve, and 95%
    intervals, which cover the choice of candidates but not of clients. The AUC's interval rests on
    DeLong's variance. The rate's includes the uncertainty of the threshold, so it starts at 0 with
    fewer than about 370 non-members. A graph has the same under `edges`, which does not enter the
    verdict. Where a local epsilon covers the messages, the report also gives the most that it
    allows.
    """

    measure = "Membership AUC"

    def answer(self, observation: Observation, question: Params, seed: int) -> Any:
        if not question:
            raise NotApplicableError(
                "The test needs a federation's message of at least 8 examples, and other examples "
                "with the same labels to set them against."
            )
        kind = kind_of(observation.inputs)(observation)
        pairs = [kind.pair_of(under_prefix(part, question)) for part in ("candidates", "public")]
        try:
            found = answer(observation, pairs[0], pairs[1], links=True)
        except InputError as reason:
            raise NotApplicableError(str(reason)) from reason
        missed = [*within_steps(observation), *_unread(observation, found.used)]
        return found, [*unmodelled(observation), *missed]

    def score(self, case: Case) -> Finding:
        key = under_prefix(MEMBERSHIP, case.truth)
        if not key or case.guess is None:
            raise NotApplicableError("The truth of this message does not say who is a member.")
        found, caveats = case.guess
        if len(found.scores) != len(key["is_member"]):
            raise InputError("The candidates of this message are not those that its truth is of.")
        details = _summary(found.scores, key["is_member"])
        if found.links is not None and "pairs" in key and key["is_edge"].sum() >= _FEWEST_EDGES:
            details["edges"] = _summary(found.links[tuple(key["pairs"].T)], key["is_edge"])
        chance = chance_of([details])
        if details["auc"] < 0.5 and chance > 1 - _SURE:
            caveats = [*caveats, "Members scored lower than luck explains, which also marks them."]
        caveat = None if chance < _SURE else " ".join(caveats) or None
        return Finding(details["auc"], 0.5, chance < _SURE, caveat, details)

    def leaks(self, series: Series) -> bool:
        """Whether luck would seldom rank members so high, in all the messages or in the best."""
        details = [finding.details for finding in series.findings]
        best = min(chance_of([own]) for own in details) * len(details)
        return min(chance_of(details) / 0.9, best / 0.1) < series.luck


def _summary(scores: Tensor, is_inside: Tensor) -> dict[str, Any]:
    values, inside = scores.double().numpy(), np.asarray(is_inside)
    return summary(values[inside], values[~inside])


def _unread(observation: Observation, used: frozenset[str]) -> list[str]:
    sizes = {name: tensor.numel() for name, tensor in observation.update.items()}
    share = sum(sizes[name] for name in used) / sum(sizes.values())
    if share >= _LEAST_SHARE_USED:
        return []
    return [f"The membership test reads dense and convolutional layers: {share:.0%} of the update."]
