"""Scores of text against worked examples and the library, and the rule for "broken"."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from text_victims import examples_of, gradient_of, model_of, texts_of

import attacks
from attacks import contracts
from attacks.stand_in.made_up import made_up_examples
from attacks.text import scoring
from harness.core.errors import InputError

TEXT = attacks.MODALITIES.build("text")
VOCABULARY = 20_000
LENGTHS = (1, 4, 6, 9), (2, 3, 5, 8)


def padded(rows):
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[-1] * (longest - len(row))] for row in rows], dtype=torch.long)


def scored(guess, truth, pool=([90, 91], [92]), **details):
    found = attacks.Reconstruction(
        padded(guess), torch.zeros(len(guess)).long(), "", 1.0, details=details
    )
    labels = torch.zeros(len(truth)).long()
    return attacks.score_text(found, padded(truth), labels, pool=padded(pool))


def corpus(count, seed):
    """Zipf's law, and four words in each sentence from one of a hundred small topics."""
    rng = np.random.default_rng(seed)
    topics = 500 + 20 * rng.integers(100, size=(count, 1)) + rng.integers(20, size=(count, 4))
    words = rng.zipf(1.2, (count, 10)) % VOCABULARY
    lengths = rng.integers(2, 11, count)
    return [[*own[:n], *topic] for own, n, topic in zip(words, lengths, topics, strict=True)]


@pytest.fixture
def _few_draws(monkeypatch):
    """Fewer make the rule more ready to fire."""
    monkeypatch.setattr(scoring, "_MOST_DRAWS", 5)


def test_a_worked_example():
    scores = scored([[5, 6, 9, 9], [1, 2, 3]], [[1, 2, 3], [5, 6, 7]], pool=[[1, 8]])
    assert [pair["match"] for pair in scores["sentences"]] == [1, 0]
    assert scores["exact_sentences"] == 0.5
    assert scores["rouge1"] == pytest.approx((1 + 4 / 7) / 2)
    assert scores["rouge2"] == pytest.approx((1 + 2 / 5) / 2)
    assert (scores["token_precision"], scores["token_recall"]) == (5 / 6, 5 / 6)
    assert scores["baseline_token_precision"] == pytest.approx(1 / 2)
    assert scores["baseline_token_recall"] == pytest.approx(1 / 6)
    assert scores["baseline_rouge1"] == pytest.approx(2 / 5 / 2)


def test_one_rebuilt_sentence_answers_for_one_true_one():
    assert scored([[1, 2], [7, 8]], [[1, 2], [1, 2]])["exact_sentences"] == 0.5
    fewer = scored([[1, 2]], [[3], [1, 2]])
    assert [pair["match"] for pair in fewer["sentences"]] == [None, 0]
    assert scored([[], []], [[1], [2]])["token_f1"] == 0


@pytest.mark.usefixtures("_few_draws")
def test_the_matching_is_the_best_by_the_librarys_rouge_of_the_written_tokens():
    from rouge_score.rouge_scorer import RougeScorer

    library, rng = RougeScorer(["rouge1", "rouge2"]), np.random.default_rng(0)

    def total(true, own):
        scores = library.score(*(" ".join(map(str, row)) for row in (true, own)))
        return sum(score.fmeasure for score in scores.values())

    for _ in range(5):
        guess, truth = ([rng.integers(4, size=n).tolist() for n in sizes] for sizes in LENGTHS)
        best = max(sum(map(total, truth, order)) for order in itertools.permutations(guess))
        scores = scored(guess, truth)
        assert 4 * (scores["rouge1"] + scores["rouge2"]) == pytest.approx(best)


@pytest.mark.usefixtures("_few_draws")
@pytest.mark.parametrize(("count", "trials"), [(1, 100), (8, 20), (100, 2)])
def test_no_guess_without_the_update_is_broken(count, trials):
    pool, library = corpus(300, 0), corpus(3000, 1)
    commonest = [token for token, _ in Counter(itertools.chain(*library)).most_common()]
    unseen = sorted(set(commonest).difference(*pool))
    for trial in range(trials):
        guesses = [corpus(count, 1000 + trial)]
        if trial < 2:
            guesses += [[commonest[:size]] for size in (10, 100, 3000)]
            guesses += [[unseen], [range(VOCABULARY)], pool[:count]]
        truth = corpus(count, 2 + trial)
        assert not any(TEXT.is_broken(scored(guess, truth, pool)) for guess in guesses)


@pytest.mark.usefixtures("_few_draws")
def test_a_set_of_tokens_is_a_leak_and_so_is_a_part_or_one_sentence():
    pool, truth = corpus(2000, 0), corpus(8, 2)
    held = sorted(set().union(*truth))
    among_false = [*held, *range(10_000, 10_000 + 4 * len(held))]
    for tokens in (held, held[::3], among_false):
        scores = scored([tokens], truth, pool, ordered=False)
        assert scores["exact_sentences"] == 0
        assert TEXT.is_broken(scores)
    many = corpus(200, 3)
    assert TEXT.is_broken(scored([sorted(set().union(*many))], many, pool[:50]))
    assert TEXT.is_broken(scored([max(many, key=len)], many, pool[:50]))


def test_sentences_that_anyone_could_guess_leak_only_if_verified():
    pool = [[1, 2], [3]] * 5
    assert not TEXT.is_broken(scored([[1, 2]], [[1, 2]], pool))
    assert TEXT.is_broken(scored([[1, 2]], [[1, 2]], pool, verified=True))


def test_what_is_no_tokens_is_refused():
    found = attacks.Reconstruction(padded([[1]]), torch.zeros(1), "", 1.0)
    good = {"tokens": padded([[1]]), "labels": torch.zeros(1), "pool": padded([[1]])}
    for key, bad, cause in [
        ("tokens", torch.rand(1, 2), "token numbers"),
        ("tokens", ["a text"], "token numbers"),
        ("pool", padded([[-1]]), "pool holds no tokens"),
        ("labels", torch.zeros(2), "2 true labels"),
    ]:
        with pytest.raises(InputError, match=cause):
            attacks.score_text(found, **good | {key: bad})


@pytest.mark.usefixtures("_few_draws")
@pytest.mark.parametrize("classes", [None, 3])
def test_the_contracts_hold_for_either_task(classes):
    own, other, public = (texts_of([4, 6, 5] * n, classes, n) for n in (1, 2, 30))
    seen, pool = gradient_of(model_of(classes=classes), own), {"public/pool": public.tokens}
    truth, unrelated = own.truth() | pool, other.subset(slice(3)).truth() | pool
    contracts.check_modality(TEXT, seen, truth)
    contracts.check_audit(attacks.AUDITS.build("content"), seen, truth, unrelated, classes or 0)
    made_up = made_up_examples(seen)
    assert made_up.labels_each_token == (classes is None)
    assert all(tensor.isfinite().all() for tensor in seen.replay(made_up).values())


def test_next_token_targets_are_no_classes_and_granting_them_is_no_attack():
    truth = examples_of([[5, 6, 7], [8, 9]]).truth() | {"public/pool": padded([[1, 2]])}
    found = attacks.Reconstruction(truth["inputs"], truth["labels"], "", 0.0)
    case = attacks.Case(truth, 0, TEXT, found=found, scores=TEXT.score(found, truth))
    assert case.scores["label_accuracy"] is None
    assert attacks.AUDITS.build("content").score(case).broken
    with pytest.raises(attacks.NotApplicableError, match="counts classes"):
        attacks.AUDITS.build("labels").score(case)
    with pytest.raises(attacks.NotApplicableError, match="the content itself"):
        attacks.AUDITS.build("content").score(replace(case, labels_granted=True))
