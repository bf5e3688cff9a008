"""Text: its default attack, its scores, and when it counts as leaked."""

from scipy.stats import poisson

from harness.modalities.inputs import Inputs
from harness.modalities.text.examples import TextExamples
from harness.modalities.text.inputs import TextInput
from harness.observation import Observation
from meta import Params

from ..attack import Budget, Reconstruction
from ..modality import MODALITIES, Leakage, Modality, Scores
from .recovery import strongest
from .scoring import are_tokens, score_text

_MARGIN = 0.75
"""Of what the luckiest guess from public text still misses, a leak gets this fraction."""
_CONFIDENCE = 0.9999
_UNGUESSABLE_BITS = 100


@MODALITIES.register("text")
class Texts(Modality):
    """Sentences and the set of their tokens, scored beside a guess from public text.

    A message is broken, and leaks, if any of these holds. Naming very many tokens meets none of
    them.

    - Every sentence is exact, and the attacker verified them.
    - One exact sentence is not public, and holds over 100 bits under the public tokens'
      frequencies.
    - It has over twice as many exact sentences, or rare tokens, as luck reaches once in 10,000
      times.
    - Token F1 or ROUGE-2 is three quarters of the way from the luckiest public guess to 1.

    No verdict on text is ever "resisted", so an audit runs only one attack. Next-token targets are
    the text itself, so if they are granted, the content audit does not apply.

    The report sets up to 32 true sentences beside the rebuilt ones. Their spellings are kept in the
    attack's `comparison.json`, which therefore holds private text.
    """

    leakage = Leakage("token_f1", "most_leaked_token_f1", "exact_sentences")
    never_resists = (
        "The attacks on text weaken under Adam, dropout, noise, top-k and too many tokens. A "
        "failure is a limit of our decoder and tests, and no sign that the text is private."
    )

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        return strongest(observation, budget, seed)

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        return score_text(found, truth["inputs"], truth["labels"], pool=truth["public/pool"])

    def examples(self, description: Inputs, tensors: Params) -> TextExamples:
        assert isinstance(description, TextInput)
        return TextExamples(tensors["inputs"], tensors["labels"], description)

    def labels_are_content(self, truth: Params) -> bool:
        return are_tokens(truth["labels"], truth["inputs"])

    def is_broken(self, scores: Scores) -> bool:
        count = len(scores["sentences"])
        exact_by_luck = count * scores["baseline_exact_sentences"] + 1 / scores["draws"]
        return (
            # Where sentences are few and alike, luck gets them too, but does not fit the update.
            (scores["exact_sentences"] == 1 and scores["fits_update"])
            or scores["exact_bits"] > _UNGUESSABLE_BITS
            or _beats_luck(round(count * scores["exact_sentences"]), exact_by_luck)
            or _beats_luck(scores["rare_tokens_found"], scores["chance_rare_tokens_found"])
            or _is_far_above(scores["token_f1"], scores["lucky_token_f1"])
            or _is_far_above(scores["rouge2"], scores["lucky_rouge2"])
        )


def _beats_luck(found: int, expected: float) -> bool:
    """Twice what luck can hope for, since the tokens of one topic come together."""
    return found > 2 * int(poisson.ppf(_CONFIDENCE, expected))


def _is_far_above(score: float, lucky: float) -> bool:
    return score > lucky + _MARGIN * (1 - lucky)
