"""How much of the private text came back, beside what a guess from public text gets."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from torch import Tensor

from harness.core.errors import InputError, import_extra
from harness.core.memory import check_memory
from harness.core.randomness import numpy_stream

from ..attack import Reconstruction
from ..images.scoring import _label_scores
from .public_text import PublicText, Sentence

_MOST_DRAWS, _FEWEST_DRAWS, _TOKENS_FOR_DRAWS = 200, 3, 10**5
_BYTES_PER_PAIR = 64


def score_text(
    reconstruction: Reconstruction, tokens: Tensor, labels: Tensor, *, pool: Tensor
) -> dict[str, Any]:
    """Score rebuilt sentences against the true ones, beside a guess from public text.

    Sentences are matched one to one. Every score counts the model's own tokens, special ones too,
    so this ROUGE is not that of words, which some papers report. The result holds these JSON
    values:

    - `exact_sentences`: the share that is right in every token.
    - `rouge1` and `rouge2`: the matched pairs' mean overlap in tokens and in pairs of adjacent
      tokens, as F-measures. A sentence of one token has a `rouge2` of 0.
    - `token_precision`, `token_recall` and `token_f1`: of the set of distinct tokens, whatever
      their sentence or order. `token_f1` is the main score of an audit.
    - Each of those with the prefix `baseline_`: its mean over `draws` batches of public sentences.
    - `lucky_rouge2`: the best of those batches. `lucky_token_f1` is the best of them and of any
      number of the commonest public tokens.
    - `most_leaked_token_f1`: the F1 score with the recall of the sentence that has the highest.
    - `rare_tokens_found`: true tokens that at most a quarter of public batches hold.
      `chance_rare_tokens_found` is the number that as many such guesses find by luck.
    - `exact_bits`: the information in the least likely exact sentence that is not public.
    - `fits_update`: whether the attacker could tell that it was right.
    - `label_accuracy`: as for images, and None where the targets are tokens.
    - `sentences`: for each true one, the row of its `match` or None, whether that is `exact`, and
      its `rouge1` and `rouge2`.

    Args:
        reconstruction: The attack's result.
        tokens: The true sentences, as int64 of the shape (count, longest), padded with -1.
        labels: The true targets.
        pool: Public sentences, in the same form.
    """
    guess = sentences_of(reconstruction.inputs, "The reconstruction")
    truth, known = sentences_of(tokens, "The truth"), sentences_of(pool, "pool")
    _check(guess, truth, known, labels)
    public, held, named = PublicText(known), set().union(*truth), set().union(*guess)
    pairs = _matched(guess, truth)
    scores: dict[str, Any] = _shares(pairs, named, held)

    work = sum(map(len, truth)) + len(truth) * fmean(map(len, known)) + len(truth) ** 2
    draws = int(np.clip(_TOKENS_FOR_DRAWS // work, _FEWEST_DRAWS, _MOST_DRAWS))
    rng = numpy_stream(0, "blind guesses")
    batches = (public.batch(len(truth), rng) for _ in range(draws))
    blind = [_shares(_matched(own, truth), set().union(*own), held) for own in batches]
    scores |= {f"baseline_{key}": fmean(own[key] for own in blind) for key in scores}

    rare = public.rare_among(named, len(truth))
    recall = max(len(named.intersection(own)) / len(set(own)) for own in truth if own)
    exact = [own for own, pair in zip(truth, pairs, strict=True) if pair["exact"]]
    return scores | {
        "most_leaked_token_f1": _f_measure(scores["token_precision"], recall),
        "lucky_token_f1": max(public.best_f1(held), *(own["token_f1"] for own in blind)),
        "lucky_rouge2": max(own["rouge2"] for own in blind),
        "draws": draws,
        "rare_tokens_found": len(held & rare.keys()),
        "chance_rare_tokens_found": float(sum(rare.values())),
        "exact_bits": max(map(public.bits, exact), default=0.0),
        "fits_update": bool(reconstruction.details.get("verified")),
        **_target_scores(reconstruction.labels, labels, tokens, pairs),
        "sentences": pairs,
    }


def sentences_of(tokens: Tensor, what: str) -> list[Sentence]:
    """Each row without its padding."""
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
        given = f"{tokens.dtype} {tuple(tokens.shape)}" if torch.is_tensor(tokens) else type(tokens)
        raise InputError(
            f"{what} must be token numbers of the shape (count, longest), padded with -1, "
            f"not {given}."
        )
    return [tuple(token for token in row if token >= 0) for row in tokens.tolist()]


def are_tokens(labels: Tensor, tokens: Tensor) -> bool:
    """Whether these targets spell the text, as those of next-token prediction do."""
    if labels.shape != tokens.shape or labels.is_floating_point():
        return False
    is_known = labels[:, :-1] >= 0
    return bool((labels[:, -1] < 0).all() and (labels[:, :-1] == tokens[:, 1:])[is_known].all())


def _check(
    guess: list[Sentence], truth: list[Sentence], pool: list[Sentence], labels: Tensor
) -> None:
    for name, sentences in {"The truth": truth, "pool": pool}.items():
        if not any(sentences):
            raise InputError(f"{name} holds no tokens.")
    if len(labels) != len(truth):
        raise InputError(f"There are {len(labels)} true labels for {len(truth)} sentences.")
    needed = _BYTES_PER_PAIR * len(truth) * max(len(guess), len(truth))
    check_memory(needed, f"Scoring {len(truth):,} sentences", "Capture smaller messages.")


def _matched(guess: list[Sentence], truth: list[Sentence]) -> list[dict[str, Any]]:
    """The pairing with the most exact sentences and, of those, the highest sum of both ROUGEs."""
    pairs: list[dict[str, Any]] = [
        {"match": None, "exact": False, "rouge1": 0.0, "rouge2": 0.0} for _ in truth
    ]
    # Sorted, so that the order of the rows settles no tie.
    rows = sorted((at for at, own in enumerate(guess) if own), key=guess.__getitem__)
    if not rows:
        return pairs
    ranked = [guess[at] for at in rows]
    numbers = {own: at for at, own in enumerate({*truth, *ranked})}
    is_exact = np.equal.outer(*([numbers[own] for own in side] for side in (truth, ranked)))
    gains = _overlaps(truth, ranked, 1) + _overlaps(truth, ranked, 2) + 3 * len(truth) * is_exact
    for true, own in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
        rouge = _rouge().score(truth[true], ranked[own])
        pairs[true] = {"match": rows[own], "exact": bool(is_exact[true, own])}
        pairs[true] |= {name: float(score.fmeasure) for name, score in rouge.items()}
    return pairs


@cache
def _rouge() -> Any:
    """The library's own tokenizer keeps only a to z and digits, so it is handed ready tokens."""
    library = import_extra("rouge_score.rouge_scorer", "text", "Scoring text")
    return library.RougeScorer(["rouge1", "rouge2"], tokenizer=SimpleNamespace(tokenize=list))


def _overlaps(truth: list[Sentence], guess: list[Sentence], size: int) -> np.ndarray:
    """ROUGE of every pair at once, which the library would give one at a time."""
    numbers: dict[tuple[Sentence, int], int] = {}
    rows = [
        [numbers.setdefault(ngram, len(numbers)) for ngram in _numbered_ngrams(own, size)]
        for own in truth + guess
    ]
    lengths, columns = np.array([*map(len, rows)]), np.fromiter(chain(*rows), np.int64)
    starts = np.append(0, lengths.cumsum())
    held = csr_array((np.ones(len(columns)), columns, starts), (len(rows), len(numbers) + 1))
    shared = (held[: len(truth)] @ held[len(truth) :].T).toarray()
    return 2 * shared / np.maximum(np.add.outer(*np.split(lengths, [len(truth)])), 1)


def _numbered_ngrams(sentence: Sentence, size: int) -> Iterator[tuple[Sentence, int]]:
    """Each repeat has its own number, so that sets of these intersect as multisets do."""
    counts = Counter(sentence[at : at + size] for at in range(len(sentence) - size + 1))
    return ((ngram, repeat) for ngram, count in counts.items() for repeat in range(count))


def _shares(pairs: list[dict[str, Any]], named: set[int], held: set[int]) -> dict[str, float]:
    precision, recall = len(named & held) / max(len(named), 1), len(named & held) / len(held)
    return {
        "exact_sentences": fmean(pair["exact"] for pair in pairs),
        **{key: fmean(pair[key] for pair in pairs) for key in ("rouge1", "rouge2")},
        "token_precision": precision,
        "token_recall": recall,
        "token_f1": _f_measure(precision, recall),
    }


def _f_measure(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _target_scores(
    found: Tensor, labels: Tensor, tokens: Tensor, pairs: list[dict[str, Any]]
) -> dict[str, float | None]:
    if are_tokens(labels, tokens) or len(found) != len(labels):
        return {"label_accuracy": None}
    spare = iter(sorted(set(range(len(found))) - {pair["match"] for pair in pairs}))
    matches = [next(spare) if pair["match"] is None else pair["match"] for pair in pairs]
    return _label_scores(found, labels, matches)
