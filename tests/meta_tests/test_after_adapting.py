"""What `predict` and `adapt` hand back."""

import warnings

import pytest
import torch
from torch import nn

import meta


def test_a_language_model_predicts_on_stacked_tasks_as_on_lists():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=6, bos_token_id=1, eos_token_id=1, **sizes)
    learner = meta.MAML(
        transformers.GPT2LMHeadModel(config),
        lambda out, ids: nn.functional.cross_entropy(out.logits.flatten(0, 1), ids.flatten()),
        lr=0.1,
        steps=1,
    ).eval()
    support, queries = torch.randint(6, (2, 3, 2, 4))
    stacked = learner.predict((support, support), queries)
    listed = learner.predict([(ids, ids) for ids in support], list(queries))
    torch.testing.assert_close(stacked.logits, torch.stack([each.logits for each in listed]))
    assert len(stacked.past_key_values) == 3


@pytest.mark.parametrize(
    ("batch_norm", "updated", "warns"),
    [
        ("transductive", False, True),
        ("inductive", False, True),
        ("frozen", False, False),
        ("transductive", True, False),
    ],
)
def test_adapt_warns_of_running_statistics_that_were_never_updated(batch_norm, updated, warns):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    if updated:
        model(x)
    learner = meta.MAML(model, nn.MSELoss(), lr=0.1, steps=1, batch_norm=batch_norm)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner.adapt((x, x))
    assert [w.filename for w in caught if "running statistics" in str(w.message)] == [
        __file__
    ] * warns
