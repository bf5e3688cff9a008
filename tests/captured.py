"""Small federations that capture, and what they saved."""

import torch
from federations import tiny

import scenarios
from harness import Observation
from scenarios.runs.captures import load_truth

MLP = {"name": "mlp", "widths": [32]}
GRAPH = {
    "dataset": {"name": "generated-graph", "size": 90, "classes": 3, "words": 24, "labels": "all"},
    "model": {"name": "gat", "heads": 2, "hidden": 4, "dropout": 0},
    "clients": 3,
    "max_examples": None,
}


def capturing(folder, capture, **settings):
    """A run that captures its last round."""
    settings = {"model": MLP, "rounds": 1} | settings
    capture = {"rounds": [settings["rounds"]]} | capture
    return scenarios.federate(tiny(capture=capture, **settings), folder)


def names(run):
    """Of the saved messages, without their round."""
    found = sorted(file.stem for file in (run.path / "observations").glob("*.safetensors"))
    assert found == sorted(file.stem for file in (run.path / "truth").glob("*.safetensors"))
    return [name.split("-", 2)[2] for name in found]


def saved(run, name):
    """An Observation, and its truth."""
    (file,) = (run.path / "observations").glob(f"round-*[0-9]-{name}.safetensors")
    return Observation.load(file), load_truth(run, file.stem)[0]


def sgd_by_hand(observation, truth):
    """The update of one step of plain SGD on all of a truth's images."""
    model, inputs = observation.model, observation.inputs.normalise(truth["inputs"])
    loss = torch.nn.functional.cross_entropy(model(inputs), truth["labels"])
    weights = dict(model.named_parameters())
    rate = observation.training.optimizer.learning_rate
    grads = torch.autograd.grad(loss, list(weights.values()))
    return {name: rate * grad for name, grad in zip(weights, grads, strict=True)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
