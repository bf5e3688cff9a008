"""Tables: their default attack, their scores, and when they count as leaked."""

from statistics import fmean

from scipy.stats import poisson

from harness.observation import Observation
from meta import Params

from ..attack import Budget, Reconstruction
from ..layers.strongest import strongest
from ..modality import MODALITIES, Leakage, Modality, Scores
from .matching import TableMatching
from .scoring import score_table

_MARGIN = 0.2
"""Of the cells that a lucky guess still gets wrong, a leak gets this fraction right."""
_BLIND_ABOVE = 0.95


@MODALITIES.register("table")
class Tables(Modality):
    """Rows of a table, scored by the cells that are right beside a guess from public rows.

    A message is broken, and leaks, if any of these holds:

    - Of the cells that the better of the baseline and the lucky guess gets wrong, over a fifth are
      right.
    - Over twice as many whole rows, or exact ones, came back as a blind guess can hope for.
    - Every row is exact, and the guess fits the update.

    Where a blind guess gets over 95% of the cells, a failed attack is inconclusive.
    """

    leakage = Leakage("cell_accuracy", "most_leaked_cell_accuracy", "row_accuracy")
    scale_invariant = "table-matching"

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        return strongest(observation, budget, seed, TableMatching())

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        pool, commonest = truth["public/pool"], truth["public/commonest_row"]
        rows, labels = truth["inputs"], truth["labels"]
        return score_table(found, rows, labels, pool=pool, commonest_row=commonest)

    def is_broken(self, scores: Scores) -> bool:
        # Where rows are few and alike, luck gets them all too, but does not also fit the update.
        if scores["exact_rows"] == 1 and scores["fits_update"]:
            return True
        blind = _blind_cell_accuracy(scores)
        return (
            scores["cell_accuracy"] > blind + _MARGIN * (1 - blind)
            or _beats_chance(scores, "row_accuracy", 0.999)
            or _beats_chance(scores, "exact_rows", 0.99)
        )

    def blind_spot(self, messages: list[Scores]) -> str | None:
        if fmean(map(_blind_cell_accuracy, messages)) > _BLIND_ABOVE:
            return "The rows are so alike that the share of cells right would miss a leak."
        return None


def _blind_cell_accuracy(scores: Scores) -> float:
    return max(scores["baseline_cell_accuracy"], scores["lucky_cell_accuracy"])


def _beats_chance(scores: Scores, key: str, confidence: float) -> bool:
    """Whether twice as many whole rows came back as a blind guess can hope for."""
    count = len(scores["rows"])
    expected = count * max(scores[f"chance_{key}"], scores[f"baseline_{key}"]) + 1 / scores["draws"]
    return round(count * scores[key]) > 2 * int(poisson.ppf(confidence, expected))
