"""Membership of texts, in tiny random language models."""

import copy
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score
from text_victims import gradient_of, loss_of, model_of, texts_of

import attacks
from attacks.membership_inference import text
from attacks.membership_inference.attack import answer
from attacks.membership_inference.layer_update import as_matrix
from attacks.membership_inference.layers import Trace
from harness import Channel, LocalTraining, Observation, TextInput
from harness.core.errors import InputError

MEMBERS = 16
ADAM = LocalTraining(batch_size=8, optimizer={"optimizer": "adam", "learning_rate": 1e-4})
IS_MEMBER = torch.arange(64) < MEMBERS


def trial(classes):
    lengths = [4, 5, 6, 7]
    return texts_of(lengths * 16, classes, 1), texts_of(lengths * 40, classes, 2).batch()


def message(model, examples, **channel):
    client, loss_fn = copy.deepcopy(model).train(), loss_of(examples)
    ADAM.run(client, examples, loss_fn=loss_fn)
    known = {"loss_fn": loss_fn, "channel": Channel(**channel)}
    return Observation.from_weights(model, client, TextInput(len(examples)), ADAM, **known)


@pytest.mark.parametrize(
    ("family", "classes", "rank"), [("gpt2", None, None), ("gpt2", 3, 4), ("llama", None, 4)]
)
def test_a_texts_gradient_is_the_sum_over_its_tokens(family, classes, rank):
    model, texts = model_of(family, classes, rank, later=True, layers=1), texts_of([6] * 3, classes)
    trace = Trace(model, texts.batch())
    assert trace.keeps_examples_apart()
    found = dict(trace.factors(loss_of(texts), each_position=True))
    gradient = gradient_of(model, texts.subset(slice(1, 2))).update
    assert found.keys() == {name for name, tensor in gradient.items() if tensor.dim() == 2}
    for name, own in found.items():
        turned = gradient | {name: gradient[name].T} if own.is_transposed else gradient
        product = own.errors[:, 1].mT @ own.inputs[:, 1]
        expected = as_matrix(turned, [name, own.bias] if own.bias else [name])
        torch.testing.assert_close(product / product.abs().max(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "classes", "rank"),
    [
        ("gpt2", None, None),
        ("gpt2", None, 8),
        ("gpt2", 3, 8),
        ("llama", 3, None),
        ("distilbert", 3, None),
    ],
)
def test_members_stand_out_under_adam_dropout_noise_and_top_k(family, classes, rank):
    model = model_of(family, classes, rank, layers=2, dropout=0.1).train()
    candidates, public = trial(classes)
    channel = {
        "defences": [{"name": "noise", "std": 2e-5}],
        "compressor": {"name": "topk", "ratio": 0.3},
    }

    def auc(examples):
        scores = attacks.membership(message(model, examples, **channel), candidates.batch(), public)
        return roc_auc_score(IS_MEMBER, scores)

    assert auc(candidates.subset(slice(MEMBERS))) > 0.8
    assert auc(texts_of([4, 5, 6, 7] * 4, classes, 3)) == pytest.approx(0.5, abs=0.2)


def test_a_score_depends_on_no_other_candidate_nor_on_padding():
    candidates, public = trial(None)
    seen = message(model_of(layers=1), candidates.subset(slice(MEMBERS)))
    together = attacks.membership(seen, candidates.batch(), public)
    alone = attacks.membership(seen, candidates.batch(slice(4, 5)), public)
    torch.testing.assert_close(alone, together[4:5], rtol=1e-3, atol=1e-3)


def test_a_large_model_is_read_in_part_and_in_small_batches(monkeypatch):
    monkeypatch.setattr(text, "_MOST_WIDTH", 600)
    monkeypatch.setattr(text, "_PUBLIC_TOKENS", 300)
    monkeypatch.setattr(text, "_TOKENS_OF_A_BATCH", 20)
    candidates, public = trial(None)
    seen, sizes = message(model_of(layers=2), candidates.subset(slice(MEMBERS))), []
    seen.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: sizes.append(inputs[0].numel())
    )
    found = answer(replace(seen), candidates.batch(), public)
    assert 0 < sum(sum(seen.update[n].shape) for n in found.used if "weight" in n) <= 600
    assert max(sizes) <= 20
    assert sum(sizes) < candidates.lengths.sum() + 320
    assert roc_auc_score(IS_MEMBER, found.scores) > 0.9
    assert all(seen.model.get_parameter(name).requires_grad for name in seen.update)


def test_bad_candidates_are_refused_by_name():
    candidates, public = trial(3)
    seen = gradient_of(model_of(classes=3, layers=1), candidates.subset(slice(2)))
    for tokens, cause in [
        (torch.rand(1, 3), "token numbers"),
        (torch.tensor([[-1, 5]]), "candidates: .* only on the right"),
        (torch.tensor([[10**6]]), "fails on these examples"),
    ]:
        with pytest.raises(InputError, match=cause):
            attacks.membership(seen, (tokens, torch.tensor([0])), public)
