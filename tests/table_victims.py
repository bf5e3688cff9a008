"""Rows of a table, and the messages that clients send about them."""

import copy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from harness import LocalTraining, Observation, TableInput
from harness.modalities.tables.examples import TableExamples
from harness.tasks.binary import Binary
from harness.tasks.regression import Regression

MIXED = [
    {"name": "age", "mean": 40, "scale": 10},
    {"name": "income", "mean": 5e4, "scale": 2e4, "flags_missing": True},
    *({"name": f"kind {n}", "categories": list("abcdef")} for n in range(4)),
]
TASKS = {
    "five classes": (5, cross_entropy, lambda count: torch.randint(5, (count,))),
    "two classes": (2, cross_entropy, lambda count: torch.randint(2, (count,))),
    "binary": (1, Binary(), lambda count: torch.randint(2, (count,))),
    "regression": (1, Regression(mean=2e5, std=5e4), lambda count: 2e5 + 5e4 * torch.randn(count)),
}


def numbers(count, features=12):
    return torch.randn(count, features), TableInput(features, count)


def mixed(count):
    is_missing = torch.rand(count, 1) < 0.3
    kinds = one_hot(torch.randint(6, (count, 4)), 6).flatten(1)
    parts = [torch.randn(count, 1), torch.randn(count, 1) * ~is_missing, is_missing, kinds]
    return torch.cat(parts, 1), TableInput(27, count, columns=MIXED)


def victim(
    rows, inputs, task="five classes", widths=(64, 64), activation=nn.ReLU, training=None, **options
):
    """An observation of one gradient, or of `training`, and the true targets."""
    outputs, loss_fn, draw = TASKS[task]
    sizes, labels = (inputs.num_features, *widths), draw(len(rows))
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    model = nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))
    if options.pop("grant", False):
        options["labels"] = labels
    if training is None:
        loss_fn(model(rows), labels).backward()
        grads = {name: weight.grad for name, weight in model.named_parameters()}
        return Observation.from_gradient(model, grads, inputs, loss_fn=loss_fn, **options), labels
    training, after = LocalTraining(**training), copy.deepcopy(model)
    training.run(after, TableExamples(rows, labels, inputs), loss_fn=loss_fn)
    seen = Observation.from_weights(model, after, inputs, training, loss_fn=loss_fn, **options)
    return seen, labels
