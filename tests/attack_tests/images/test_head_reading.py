"""The head's update, solved for what each example put through it."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from victims import examples_of, gradient_victim, score, training_victim

import attacks
from attacks.images.head_reading import read_head
from attacks.images.labels import recover_labels
from attacks.images.matching.problem import Problem
from harness import Channel, LocalTraining, Observation

REPEATED = torch.tensor([4, 1, 1, 7, 1, 4])


def cnn(activation=nn.ReLU, bias=True, confidence=1, classes=10):
    head = nn.Linear(1024, classes, bias=bias)
    head.weight.data *= confidence
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), activation(), nn.Flatten(), head)


def read(seen):
    return read_head(seen, seen.inputs, recover_labels(seen, seen.inputs))


def assert_exact(reading, model, seen, images, labels):
    features = model[:3](seen.inputs.normalise(images)).detach()
    errors = model[3](features).detach().softmax(1) - one_hot(labels, model[3].out_features)
    rows = torch.cdist(features, reading.features).argmin(1)
    assert sorted(rows.tolist()) == list(range(len(labels)))
    torch.testing.assert_close(reading.features[rows], features, atol=2e-3, rtol=0)
    torch.testing.assert_close(reading.errors[rows], errors, atol=1e-3, rtol=0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("labels", [[3], [7, 2, 5]])
def test_distinct_labels_need_no_zeros(labels, bias):
    model = cnn(nn.Tanh, bias)
    seen, images, labels = gradient_victim(model, len(labels), labels=torch.tensor(labels))
    assert_exact(read(seen), model, seen, images, labels)


@pytest.mark.parametrize("confidence", [1, 10])
def test_repeated_labels_are_told_apart_after_a_relu(confidence):
    model = cnn(confidence=confidence)
    seen, images, labels = gradient_victim(model, 6, labels=REPEATED)
    assert_exact(read(seen), model, seen, images, labels)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_false_root_is_not_accepted_where_the_errors_fill_their_space(classes, bias):
    model, labels = cnn(bias=bias, classes=classes), torch.arange(classes - 1)
    examples = examples_of(classes - 1, labels=labels)
    LocalTraining(epochs=30, optimizer={"learning_rate": 0.02}).run(model, examples)
    client = copy.deepcopy(model)
    cross_entropy(client(examples.batch()[0]), labels).backward()
    gradient = {name: weight.grad for name, weight in client.named_parameters()}
    seen = Observation.from_gradient(model, gradient, examples.inputs)
    reading = read_head(seen, seen.inputs, labels)
    if bias:
        assert_exact(reading, model, seen, examples.images, labels)
    else:
        assert reading is None


def test_each_example_is_put_in_its_step():
    model, training = cnn(), LocalTraining(batch_size=4, optimizer={"learning_rate": 0.01})
    seen, images, labels = training_victim(model, 6, training, REPEATED)
    reading = read(seen)
    features = model[:3](seen.inputs.normalise(images))
    rows = torch.cdist(reading.features, features).argmin(1)
    assert sorted(rows[:4].tolist()) == [0, 1, 2, 3]
    assert sorted(rows[4:].tolist()) == [4, 5]
    assert torch.equal(reading.errors.argmin(1), labels[rows])


def test_granted_labels_set_the_order_and_wrong_ones_get_no_solution():
    seen, _, labels = gradient_victim(cnn(), 6, labels=REPEATED)
    assert torch.equal(read(replace(seen, labels=labels.int())).errors.argmin(1), labels)
    assert read(replace(seen, labels=(labels + 1) % 10)) is None


def test_nothing_is_returned_that_the_update_does_not_give():
    def trained(model=None, labels=REPEATED, channel=None, **training):
        training = LocalTraining(**{"optimizer": {"learning_rate": 0.01}} | training)
        return training_victim(
            model or cnn(), len(labels), training, labels, channel=Channel(**channel or {})
        )[0]

    narrow = nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.ReLU(), nn.Linear(3, 10))
    for seen in (
        trained(cnn(nn.Tanh)),
        trained(narrow),
        trained(labels=torch.arange(10)),
        trained(epochs=2),
        trained(channel={"compressor": "topk"}),
        trained(optimizer={"optimizer": "adam"}),
        trained(batch_size=2, optimizer={"learning_rate": 0.01, "sgd_momentum": 0.9}),
    ):
        assert read(seen) is None


def test_one_image_twice_is_not_taken_for_two():
    model, seen = cnn(), gradient_victim(cnn(), 2)[0]
    client = copy.deepcopy(model)
    twice = torch.randn(1, 3, 8, 8).repeat(2, 1, 1, 1)
    cross_entropy(client(twice), torch.tensor([3, 3])).backward()
    gradient = {name: weight.grad for name, weight in client.named_parameters()}
    assert read(Observation.from_gradient(model, gradient, seen.inputs)) is None


def test_matching_rebuilds_images_that_share_a_label(monkeypatch):
    seen, images, labels = gradient_victim(cnn(), 6, labels=REPEATED)
    method = {"name": "matching", "iterations": 100}
    found = attacks.invert(seen, method=method)
    assert found.details["head_solved"]
    assert sorted(found.labels.tolist()) == sorted(labels.tolist())
    monkeypatch.setattr(Problem, "head", None)
    assert score(found, images) > score(attacks.invert(seen, method=method), images) + 10
