"""Losses whose targets are no class numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy, mse_loss, smooth_l1_loss
from victims import examples_of, gain, gradient_victim, score

import attacks
from attacks.images.errors import errors_under
from attacks.images.targets import explaining_targets, is_cross_entropy
from harness import InputError, LocalTraining, Observation, OptimizerConfig


def cnn(outputs=1, *tail, activation=nn.Tanh):
    body = nn.Conv2d(3, 10, (3, 1)), activation(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(480, outputs), *tail)


def mlp(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 60), nn.ReLU(), nn.Linear(60, outputs))


def squeezing(outputs, labels):
    return bce(outputs.squeeze(1), labels.float())


def match(observation, iterations=200, name="matching"):
    return attacks.invert(observation, method={"name": name, "iterations": iterations})


ONE_IMAGE = {
    "bce, label 0": (cnn, bce, [[0.0]]),
    "bce, label 1": (cnn, bce, [[1.0]]),
    "mse": (cnn, mse_loss, [[1.0]]),
    "squeezed by the model": (lambda: cnn(1, nn.Flatten(0)), bce, [1.0]),
    "squeezed by the loss": (cnn, squeezing, [1.0]),
    "a sigmoid in the model": (lambda: cnn(1, nn.Sigmoid()), nn.BCELoss(), [[1.0]]),
    "regression": (cnn, mse_loss, [[37.5]]),
    "multi-label": (lambda: cnn(4), bce, [[1.0, 0.0, 1.0, 1.0]]),
}


@pytest.mark.parametrize("case", ONE_IMAGE)
def test_one_image_and_its_target_come_back(case):
    build, loss, targets = ONE_IMAGE[case]
    seen, images, targets = gradient_victim(build(), 1, labels=torch.tensor(targets), loss_fn=loss)
    found = match(seen)
    assert score(found, images) > 40
    torch.testing.assert_close(found.labels, targets, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["matching", "idlg", "inverting-gradients"])
def test_a_relu_network_leaks_either_label(name):
    model = cnn(activation=nn.ReLU)
    for label in (0.0, 1.0):
        seen, images, _ = gradient_victim(model, 1, labels=torch.tensor([[label]]), loss_fn=bce)
        found = match(seen, 100, name)
        assert found.labels.tolist() == [[label]]
        assert name == "idlg" or gain(found, images) > 5  # Kinks stall L-BFGS.


@pytest.mark.parametrize("labels", [[1.0, 1.0], [1.0, 0.0]])
@pytest.mark.parametrize("is_granted", [False, True])
def test_fedavg_steps_on_binary_labels(labels, is_granted):
    examples, model = examples_of(2, labels=torch.tensor(labels)[:, None]), cnn()
    training = LocalTraining(optimizer=OptimizerConfig(learning_rate=0.001), batch_size=1)
    training.run(client := copy.deepcopy(model), examples, loss_fn=bce)
    granted = examples.labels if is_granted else None
    found = match(
        Observation.from_weights(
            model, client, examples.inputs, training, loss_fn=bce, labels=granted
        )
    )
    assert sorted(found.labels.flatten().tolist()) == sorted(labels)
    assert gain(found, examples.images) > 2  # Images that share a label blend.


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (bce, [[1.0]]),
        (bce, [[0.3]]),
        (bce, [[1.0, 0.0, 1.0], [0.0, 0.0, 1.0]]),
        (mse_loss, [[1.5, -2.25, 0.1], [0.4, 7.0, -1.0]]),
    ],
)
def test_the_closed_form_solves_for_targets(loss, targets):
    targets = torch.tensor(targets)
    model = mlp(targets.shape[1])
    seen, images, _ = gradient_victim(model, len(targets), labels=targets, loss_fn=loss)
    found = attacks.invert(seen)
    scores = attacks.score_images(found, images, targets, mean_image=torch.tensor(0.5))
    assert found.method == "closed-form"
    assert scores["psnr"] > 60
    assert scores["target_error"] < 1e-3
    assert found.mismatch < 1e-6


def test_a_loss_that_is_not_linear_in_its_targets():
    outputs, targets = torch.tensor([[3.0, -2.0]]), torch.tensor([[3.4, -2.7]])
    errors = errors_under(smooth_l1_loss, outputs, targets)
    found = explaining_targets(smooth_l1_loss, outputs, errors, 0.0)
    torch.testing.assert_close(found, targets, atol=1e-3, rtol=0)


def test_cross_entropy_is_known_by_what_it_does():
    like = torch.zeros(())
    assert is_cross_entropy(nn.CrossEntropyLoss(), 4, like)
    assert is_cross_entropy(lambda outputs, labels: cross_entropy(outputs, labels), 4, like)
    assert not is_cross_entropy(nn.CrossEntropyLoss(label_smoothing=0.1), 4, like)
    assert not is_cross_entropy(nn.CrossEntropyLoss(reduction="sum"), 4, like)
    assert not is_cross_entropy(squeezing, 1, like)


def test_granted_labels_that_the_loss_refuses_are_named():
    seen, _, _ = gradient_victim(cnn(), 1, labels=torch.ones(1, 1), loss_fn=bce)
    wrong = Observation.from_gradient(
        seen.model, seen.update, seen.inputs, loss_fn=bce, labels=torch.ones(1)
    )
    with pytest.raises(InputError, match=r"granted labels.*shape \(1,\)"):
        match(wrong)


@pytest.mark.parametrize(
    ("found", "labels", "accuracy", "error"),
    [
        ([[1.0], [1.0]], [[1.0], [0.0]], 0.5, 0.5),
        ([1.0, 0.0], [[1.0], [0.0]], 1.0, 0.0),
        ([[1.0], [0.0]], [1, 0], 1.0, None),
        ([[1.0, 0.0], [1.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]], 0.5, 0.25),
        ([[0.5], [2.0]], [[0.75], [2.25]], None, 0.25),
        ([-1, -1], [[0.75], [2.25]], None, None),
    ],
)
def test_targets_are_scored_by_their_kind(found, labels, accuracy, error):
    images = examples_of(2).images
    guess = attacks.Reconstruction(images.flip(0), torch.tensor(found).flip(0), "test", 0.0)
    scores = attacks.score_images(guess, images, torch.tensor(labels), mean_image=images.mean(0))
    assert (scores["label_accuracy"], scores.get("target_error")) == (accuracy, error)
