"""Reading examples from an update to crafted weights."""

import copy
import json
from itertools import count as ticks

import pytest
import torch
from table_victims import TASKS, mixed, numbers
from torch import nn
from torch.nn.functional import cross_entropy
from victims import gain, smooth_images

from attacks import invert
from attacks.attack import UNKNOWN_LABEL, Budget
from attacks.contracts import check_attack
from attacks.crafted.attack import CraftedBins
from harness import (
    Channel,
    ImageExamples,
    ImageInput,
    InputError,
    LocalTraining,
    Observation,
    TableExamples,
)
from harness.crafted import craft
from harness.tasks.multilabel import Multilabel

ONE_STEP, STEPS = LocalTraining(batch_size=None), LocalTraining(batch_size=4)


def images(count):
    pixels = (255 * smooth_images(count)).round() / 255
    return ImageExamples(pixels, torch.randint(4, (count,)), ImageInput((3, 8, 8), 1, 0.5, 0.25))


def mlp(features=192, outputs=4, units=256, activation=nn.ReLU):
    hidden = nn.Linear(features, units), activation(), nn.Linear(units, 16), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, outputs))


def cnn():
    front = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 4))


def crafted(model, public, training):
    model.load_state_dict(craft(model, public, training), strict=False)
    return model


def sent(model, examples, training, loss_fn=cross_entropy, **options):
    client, inputs = copy.deepcopy(model), examples.description()
    if training is not None:
        training.run(client, examples, loss_fn=loss_fn)
        return Observation.from_weights(model, client, inputs, training, loss_fn=loss_fn, **options)
    batch, labels = examples.batch()
    loss_fn(client(batch), labels).backward()
    gradient = {name: weight.grad for name, weight in client.named_parameters()}
    return Observation.from_gradient(model, gradient, inputs, loss_fn=loss_fn, **options)


def alone(model, examples, layer=1):
    """Which examples open a set of units that no other does."""
    is_open = model[: layer + 1](examples.batch()[0]) > 0
    _, which, counts = is_open.unique(dim=0, return_inverse=True, return_counts=True)
    return counts[which] == 1


def nearest(found, examples):
    """For each true example: the largest error of the best guess, and that guess's position."""
    truth = examples.truth()["inputs"].flatten(1)
    return torch.cdist(truth, found.inputs.flatten(1), p=float("inf")).min(1)


@pytest.mark.parametrize("training", [None, ONE_STEP, {"optimizer": "adam", "batch_size": None}])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_exactly_the_images_alone_in_their_bins_come_back_first(training, activation):
    training = LocalTraining(**training) if isinstance(training, dict) else training
    model, examples = crafted(mlp(activation=activation), images(500), training), images(64)
    found = invert(sent(model, examples, training))
    (errors, at), is_alone = nearest(found, examples), alone(model, examples)
    assert (found.method, len(found.inputs)) == ("crafted", 64)
    assert 32 < is_alone.sum() < 64
    assert (errors < 0.5 / 255).equal(is_alone)
    assert sorted(at[is_alone].tolist()) == list(range(found.details["pure"]))
    assert found.labels[at][is_alone].equal(examples.labels[is_alone])
    assert found.details["labels_certain"]
    assert not found.details["verified"]
    assert any("repeats" in sentence for sentence in found.details["ignored"])


def test_a_leaky_relu_serves_too():
    model, examples = crafted(mlp(activation=nn.LeakyReLU), images(500), None), images(16)
    assert (nearest(invert(sent(model, examples, None)), examples)[0] < 1e-3).sum() >= 12


def test_one_image_is_verified():
    model, examples = crafted(mlp(), images(100), ONE_STEP), images(1)
    found = invert(sent(model, examples, ONE_STEP))
    torch.testing.assert_close(found.inputs, examples.images)
    assert found.details["verified"]


@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("optimizer", [{}, {"sgd_momentum": 0.9, "weight_decay": 5e-4}])
def test_local_steps_and_sums_lose_little(clients, optimizer):
    training = LocalTraining(optimizer=optimizer, batch_size=4)
    model, examples = crafted(mlp(), images(500), training), images(32)
    parts = torch.arange(32).chunk(clients)
    seen = [sent(model, examples.subset(part), training) for part in parts]
    found = invert(seen[0] if clients == 1 else Observation.from_sum(seen))
    errors, at = nearest(found, examples)
    is_exact = errors < 0.01
    assert is_exact.sum() >= alone(model, examples).sum() - 4
    are_right = found.labels[at][is_exact].equal(examples.labels[is_exact])
    assert are_right or (optimizer and not found.details["labels_certain"])


@pytest.mark.parametrize("training", [None, STEPS], ids=["gradient", "steps"])
@pytest.mark.parametrize("table", [mixed, numbers])
@pytest.mark.parametrize("task", TASKS)
def test_rows_and_their_targets_under_any_task(task, table, training):
    outputs, loss_fn, draw = TASKS[task]
    (values, inputs), labels = table(516), draw(516)
    everyone = TableExamples(values, labels, inputs)
    public, examples = everyone.subset(slice(500)), everyone.subset(slice(500, None))
    model = crafted(mlp(inputs.num_features, outputs), public, training)
    found = invert(sent(model, examples, training, loss_fn))
    errors, at = nearest(found, examples)
    is_exact = errors < 0.02
    assert is_exact.sum() >= alone(model, examples).sum() - (0 if training is None else 3)
    if task != "regression" or training is None:
        read, true = found.labels[at][is_exact], examples.labels[is_exact]
        torch.testing.assert_close(read, true, rtol=1e-3, atol=0)


@pytest.mark.parametrize("is_granted", [False, True])
def test_several_targets_are_only_placed_if_granted(is_granted):
    values, inputs = numbers(508)
    everyone = TableExamples(values, torch.randint(2, (508, 3)).float(), inputs)
    model, examples = (
        crafted(mlp(12, 3), everyone.subset(slice(8, None)), None),
        everyone.subset(slice(8)),
    )
    granted = examples.labels.flip(0) if is_granted else None
    found = invert(sent(model, examples, None, Multilabel(), labels=granted))
    (errors, at), is_alone = nearest(found, examples), alone(model, examples)
    assert errors[is_alone].max() < 1e-3
    if is_granted:
        assert found.labels[at][is_alone].equal(examples.labels[is_alone])
    else:
        assert (found.labels == UNKNOWN_LABEL).all()
        assert any("did not read the targets" in line for line in found.details["ignored"])


@pytest.mark.parametrize(
    ("channel", "decibels"),
    [
        ({"defences": [{"name": "clip", "norm": 1e-3}]}, 50),
        ({"defences": [{"name": "noise", "std": 0.05}]}, 12),
        ({"compressor": {"name": "quantize", "bits": 8}}, 20),
        ({"compressor": {"name": "topk", "ratio": 0.5}}, 0),
    ],
)
def test_a_distorted_update_gives_less_and_says_so(channel, decibels):
    model, examples = crafted(mlp(), images(500), ONE_STEP), images(8)
    found = invert(sent(model, examples, ONE_STEP, channel=Channel(**channel)), method="crafted")
    assert gain(found, examples.images) > decibels
    assert any("might read more" in sentence for sentence in found.details["ignored"])


def test_noise_alone_is_not_read_and_matching_takes_over():
    model = crafted(mlp(), images(100), ONE_STEP)
    channel = Channel(defences=[{"name": "noise", "std": 1e4}])
    seen = sent(model, images(2), ONE_STEP, channel=channel)
    with pytest.raises(InputError, match="No example stands out"):
        invert(seen, method="crafted")
    assert "No example stands out" in invert(seen, seconds=0.2).details["crafted"]


def test_several_steps_of_adam_claim_no_pure_bin():
    training = LocalTraining(optimizer="adam", batch_size=4)
    model, examples = crafted(mlp(), images(500), training), images(16)
    found = invert(sent(model, examples, training), method="crafted")
    assert (found.details["pure"], found.details["labels_certain"]) == (0, False)
    pairs = torch.cat([examples.images, found.inputs]).flatten(1)
    assert pairs.corrcoef()[:16, 16:].nan_to_num().amax(1).max() > 0.7


@pytest.mark.parametrize("training", [None, STEPS], ids=["gradient", "steps"])
def test_features_of_a_cnn_become_images(training):
    model, examples = crafted(cnn(), images(300), training), images(8)
    found = invert(sent(model, examples, training))
    assert found.details["from_features"]
    assert nearest(found, examples)[0][alone(model, examples, 4)].median() < 0.03


def test_the_descent_keeps_to_the_budget():
    seen, clock = sent(crafted(cnn(), images(100), None), images(20), None), ticks()
    reported = []
    found = CraftedBins().run(seen, Budget(50, reported.append, lambda: next(clock)), 0)
    assert next(clock) <= 50
    assert len(found.inputs) == 20
    assert reported == sorted(reported)
    assert reported[-1] == 1
    json.dumps(found.details)


def test_it_keeps_the_contract():
    for model in (mlp(), cnn()):
        seen = sent(crafted(model, images(100), STEPS), images(8), STEPS)
        check_attack(CraftedBins(iterations=2), seen)


def test_honest_weights_are_refused():
    with pytest.raises(InputError, match="weights that a malicious server chose"):
        invert(sent(mlp(), images(2), None), method="crafted")
