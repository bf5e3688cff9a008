import pytest
import torch
from language_models import tiny_transformer
from text_victims import attacked, gradient_of, model_of, rows_of, set_of, steps_of, texts_of

from harness import LocalTraining, TextExamples, TextInput

CAUSAL = ["gpt2", "llama"]


def assert_exact(found, examples):
    if examples.labels_each_token:
        assert rows_of(found.inputs) == rows_of(examples.tokens)
    else:
        assert rows_of(found.inputs, found.labels) == rows_of(examples.tokens, examples.labels)
    assert found.details["ordered"]


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize(
    "adapter", [{}, {"embeddings": True}, {"rank": 32}, {"rank": 32, "later": True}], ids=str
)
def test_one_gradient_gives_every_text_and_target(family, classes, adapter):
    examples = texts_of([7, 3, 9, 5], classes)
    found = attacked(gradient_of(model_of(family, classes, **adapter), examples))
    assert_exact(found, examples)
    assert found.details["verified"]
    assert found.mismatch < 1e-4


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("adapter", [{}, {"rank": 32}], ids=str)
def test_the_last_token_is_found_where_no_end_token_follows(family, adapter):
    examples = texts_of([7, 3, 9, 5], last=None)
    found = attacked(gradient_of(model_of(family, **adapter), examples))
    assert_exact(found, examples)
    assert found.details["verified"]


@pytest.mark.parametrize("family", CAUSAL)
def test_several_steps_give_the_texts_and_are_not_called_verified(family):
    examples = texts_of([7, 3, 9, 5, 4, 6])
    optimizer = {"optimizer": "sgd", "learning_rate": 1e-3}
    training = LocalTraining(optimizer=optimizer, batch_size=2)
    found = attacked(steps_of(model_of(family), examples, training))
    assert_exact(found, examples)
    assert not found.details["verified"]


@pytest.mark.parametrize("family", [*CAUSAL, "distilbert"])
def test_a_low_rank_adapter_gives_the_set_of_more_tokens_than_its_rank(family):
    examples = texts_of([6, 5, 6, 5], 2)
    found = attacked(gradient_of(model_of(family, 2, rank=4, later=True, width=128), examples))
    assert set_of(found.inputs) == set_of(examples.tokens)
    assert not found.details["verified"]


@pytest.mark.parametrize("adapter", [{}, {"embeddings": True}, {"rank": 32}], ids=str)
def test_an_encoder_gives_the_exact_set_of_tokens(adapter):
    examples = texts_of([7, 3, 9, 5], 2)
    found = attacked(gradient_of(model_of("distilbert", 2, **adapter), examples))
    assert set_of(found.inputs) == set_of(examples.tokens)
    assert found.details["tokens_exact"]


def test_a_padding_token_whose_row_is_zero_is_not_found_and_hides_nothing():
    examples = TextExamples.for_next_token(torch.tensor([[5, 6, 7, 8, 0], [10, 11, 0, -1, -1]]))
    model = TextInput().callable(tiny_transformer("llama", pad_token_id=2))
    assert not model.get_input_embeddings().weight[2].any()
    found = attacked(gradient_of(model, examples))
    assert_exact(found, examples)
    assert found.details["verified"]


def test_an_encoder_gives_one_text_whole():
    examples = texts_of([12], 3)
    found = attacked(gradient_of(model_of("distilbert", 3), examples))
    assert_exact(found, examples)
    assert found.details["verified"]
    assert torch.equal(found.labels, examples.labels)
