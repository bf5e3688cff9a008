"""What a membership trial may draw from texts."""

from ...data.candidate_pool import CandidatePool
from .examples import TextExamples

_MOST_TOKENS, _FEWEST_TEXTS = 2**13, 48


class TextPool(CandidatePool):
    """Each token costs the attacker a pass through a language model."""

    def room(self) -> float:
        public = self._data.test_examples()
        assert isinstance(public, TextExamples)
        return max(_MOST_TOKENS / float(public.lengths.double().mean()), _FEWEST_TEXTS)
