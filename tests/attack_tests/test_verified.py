"""Updates that separate perfectly into rows which are not the client's."""

import copy

import pytest
import torch
from torch import nn

import attacks
from harness import Channel, LocalTraining, Observation, TableInput
from harness.modalities.tables.examples import TableExamples


def mlp(*front):
    return nn.Sequential(*front, nn.Linear(12, 128), nn.ReLU(), nn.Linear(128, 4))


def attacked(model, count, training=None, **channel):
    """The details of the closed form, and whether it gave every row."""
    rows, inputs = torch.randn(count, 12), TableInput(12, count)
    training, channel = LocalTraining(**training or {}), Channel(**channel)
    client, examples = copy.deepcopy(model), TableExamples(rows, torch.arange(count), inputs)
    training.run(client, examples, defences=channel.defences, secret=torch.Generator())
    seen = Observation.from_weights(model, client, inputs, training, channel=channel)
    found = attacks.invert(seen, method={"name": "closed-form", "rounds": 3})
    return found.details, bool(torch.cdist(rows, found.inputs).amin(1).max() < 0.05)


@pytest.mark.parametrize("front", [nn.Dropout(0.2), nn.ReLU(), nn.Hardtanh()], ids=str)
def test_what_dropout_or_a_clamp_leaves_of_the_rows_is_not_verified(front):
    details, is_right = attacked(mlp(front), 3)
    assert (details["certified"], details["verified"], is_right) == (3, False, False)


def test_a_clamp_that_no_row_reaches_does_no_harm():
    details, is_right = attacked(mlp(nn.Hardtanh(-9, 9)), 3)
    assert (details["verified"], is_right) == (True, True)


def test_the_signs_of_a_row_are_not_certified():
    details, is_right = attacked(nn.Sequential(nn.Linear(12, 4)), 1, compressor="sign")
    assert (details["certified"], details["verified"], is_right) == (0, False, False)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, {"defences": ["soteria", {"name": "noise", "std": 1e-6}]}),
        (1, {"defences": ["soteria"], "compressor": "quantize"}),
        (3, {"defences": ["soteria"], "training": {"optimizer": {"weight_decay": 0.01}}}),
        (3, {"defences": [{"name": "soteria", "sparsity": 0.2}], "training": {"batch_size": 1}}),
    ],
    ids=["noise", "rounding", "weight decay", "a mask for each step"],
)
def test_a_mask_that_leaves_no_column_of_zeros_is_still_a_mask(count, settings):
    details, is_right = attacked(mlp(), count, **settings)
    assert (details["certified"], details["verified"], is_right) == (0, False, False)
