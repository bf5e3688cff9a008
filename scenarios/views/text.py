"""How reconstructed sentences are shown."""

from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import ClassVar

from attacks.text.public_text import Sentence
from attacks.text.scoring import sentences_of
from harness.core.errors import InputError, MissingExtraError
from harness.modalities.text.inputs import TextInput

from .formats import number, percent, visible
from .passages import ELSEWHERE, IN_PLACE, Passage, Passages, Span
from .spelling import spelled
from .view import VIEWS, Cell, Comparison, Measure, Scores, View

_MOST_SENTENCES, _MOST_TOKENS = 32, 1024
_MARKS = (
    "A highlighted token stands in both sentences, in the same order. One with a dotted line is "
    "elsewhere on the other side."
)
_UNORDERED = (
    "The attack found tokens but no order, so they are listed by their number in the vocabulary, "
    "and its exact sentences and ROUGE say nothing."
)
_NO_TOKENIZER = "No tokenizer was at hand, so each token is shown by its number."


@VIEWS.register("text")
class TextView(View):
    """Shows rebuilt texts beside the true ones, with their scores."""

    heading = "What the messages leaked of their text"
    measures: ClassVar[dict[str, Measure]] = {
        "exact_sentences": Measure("Exact sentences", percent),
        "rouge1": Measure("ROUGE-1"),
        "rouge2": Measure("ROUGE-2"),
        "token_precision": Measure("Token precision", percent),
        "token_recall": Measure("Token recall", percent),
        "token_f1": Measure("Token F1", percent),
    }

    def explanation(self, scores: list[Scores]) -> str:
        return (
            "Sentences are matched one to one, and ROUGE counts the model's own tokens. Token "
            "precision and recall are those of the set of distinct tokens, in any order. The "
            "baseline is what an attacker with no update gets: as many public sentences."
        )

    def columns(self, scores: list[Scores]) -> dict[str, Cell]:
        columns = super().columns(scores)
        if any(score.get("label_accuracy") is not None for score in scores):
            columns["Labels found"] = lambda score: percent(score.get("label_accuracy"))
        if any("target_error" in score for score in scores):
            columns["Target error"] = lambda score: number(score.get("target_error"))
        return columns

    def wording(self, compared: Comparison) -> dict[str, list[str]] | None:
        """The text of each token, for every sequence that `cards` shows."""
        described = compared.found.description
        if not isinstance(described, TextInput):
            return None
        try:
            tokenizer = described.load_tokenizer()
        except (InputError, MissingExtraError):
            return None
        shown = _Shown(compared)
        sequences = [*(own for pair in shown.pairs for own in pair), *zip(shown.loose)]
        return {_key(own): spelled(tokenizer, own[:_MOST_TOKENS]) for own in sequences if own}

    def cards(self, compared: Comparison) -> Passages:
        """Each private sentence beside the rebuilt one, or what was rebuilt if that is all."""
        shown, wording = _Shown(compared), compared.wording or {}

        def passage(own: Sentence, mark: Callable[[int], str]) -> Passage:
            pieces = wording.get(_key(own)) or [f" #{token}" for token in own[:_MOST_TOKENS]]
            return Passage([*_spans(pieces, mark), *[Span(" …")] * (len(own) > len(pieces))])

        def beside(own: Sentence, other: Sentence, anywhere: set[int]) -> Passage:
            places = _in_place(own[:_MOST_TOKENS], other[:_MOST_TOKENS])
            return passage(
                own, lambda at: IN_PLACE if at in places else ELSEWHERE * (own[at] in anywhere)
            )

        rows = []
        for true, own in shown.pairs:
            private = [beside(true, own, shown.named)] if shown.held else []
            rows.append([*private, *[beside(own, true, shown.held)] * shown.is_ordered])
        if not shown.is_ordered:
            loose = [
                Span(span.text.strip() or span.text, ELSEWHERE * (token in shown.held))
                for token in shown.loose
                for span in passage((token,), lambda _: "").spans
            ]
            rows = rows or [[]]
            rows[0].append(Passage(loose, rows=len(rows), is_list=True))
        header = ["Private"] * bool(shown.held)
        header.append("Rebuilt" if shown.is_ordered else "Tokens found, in no order")
        notes = [_MARKS] * bool(shown.held) + [_UNORDERED] * (not shown.is_ordered)
        notes = notes if shown.named else ["The attack found no tokens."]
        notes += [_NO_TOKENIZER] * bool((shown.pairs or shown.loose) and not wording)
        notes += [f"Further {noun} not shown: {n:,}." for noun, n in shown.hidden.items() if n > 0]
        return Passages("Rebuilt text", header, rows, notes)


class _Shown:
    """The `pairs` of a true and a rebuilt sentence, and the `loose` tokens, that fit a page."""

    def __init__(self, compared: Comparison) -> None:
        guess = sentences_of(compared.found.inputs, "The reconstruction")
        truth: list[Sentence] = []
        pairs: list[tuple[Sentence, Sentence]] = [((), own) for own in guess if own]
        self.is_ordered = bool(compared.found.details.get("ordered", True))
        if compared.truth and compared.scores:
            truth = sentences_of(compared.truth["inputs"], "The truth")
            matches = (pair["match"] for pair in compared.scores["sentences"])
            rebuilt = (() if at is None else guess[at] for at in matches)
            pairs = list(zip(truth, rebuilt, strict=True))
        self.held: set[int] = set().union(*truth)
        self.named: set[int] = set().union(*guess)
        loose = []
        if not self.is_ordered:
            pairs, loose = [(own, ()) for own in truth], sorted(self.named)
        self.pairs, self.loose = pairs[:_MOST_SENTENCES], loose[:_MOST_TOKENS]
        self.hidden = {
            "sentences": len(pairs) - _MOST_SENTENCES,
            "tokens": len(loose) - _MOST_TOKENS,
        }


def _key(sentence: Iterable[int]) -> str:
    return " ".join(map(str, sentence))


def _in_place(own: Sentence, other: Sentence) -> set[int]:
    """The positions in `own` that line up with `other`, by one alignment for both sides."""
    is_first = own <= other
    matcher = SequenceMatcher(None, min(own, other), max(own, other), autojunk=False)
    blocks = matcher.get_matching_blocks()
    return {(a if is_first else b) + step for a, b, size in blocks for step in range(size)}


def _spans(pieces: list[str], mark: Callable[[int], str]) -> Iterator[Span]:
    """A character that takes several tokens has the weakest mark among them."""
    marks = []
    for at, piece in enumerate(pieces):
        marks.append(mark(at))
        if piece:
            yield Span(visible(piece), min(marks, key=["", ELSEWHERE, IN_PLACE].index))
            marks = []
