import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import attacks
from attacks.images.labels import recover_labels
from attacks.layers import reading
from harness import ImageInput, InputError, LocalTraining, Observation
from harness.channel.channel import Channel
from harness.modalities.images.examples import ImageExamples
from scenarios.audits.threat import threat_model

SHAPE = (3, 8, 8)


def mlp(activation=nn.ReLU, bias=True, width=200):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, width, bias=bias), activation(), nn.Linear(width, 10)
    )


def observe(model, labels, images=None, channel=None, **training):
    labels = torch.tensor(labels)
    images = torch.rand(len(labels), *SHAPE) if images is None else images
    inputs = ImageInput(SHAPE, len(labels), (0.4, 0.5, 0.6), 0.25)
    training, after = LocalTraining(**training), copy.deepcopy(model)
    training.run(after, ImageExamples(images, labels, inputs))
    observation = Observation.from_weights(model, after, inputs, training, channel=channel)
    return observation, images, labels


def assert_exact(observation, images, labels):
    found = attacks.invert(observation)
    scores = attacks.score_images(found, images, labels, mean_image=torch.tensor(0.5))
    assert (found.method, found.details["verified"]) == ("closed-form", True)
    assert scores["least_leaked_psnr"] > 60
    assert torch.equal(found.labels[[row["match"] for row in scores["images"]]], labels)
    return found


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_one_image_is_exact_whatever_follows_the_layer(activation):
    assert assert_exact(*observe(mlp(activation), [4])).mismatch < 1e-8


@pytest.mark.parametrize("labels", [range(8), [3] * 8], ids=["distinct", "repeated"])
def test_a_batch_is_exact(labels):
    assert assert_exact(*observe(mlp(), list(labels))).mismatch < 1e-8


def test_local_steps_are_exact_and_in_their_order():
    observation, images, labels = observe(mlp(), [1, 1, 5, 2, 7, 5], batch_size=1)
    torch.testing.assert_close(
        assert_exact(observation, images, labels).inputs, images, atol=1e-3, rtol=0
    )


def test_epochs_with_momentum_and_decay_are_exact():
    optimizer = {"learning_rate": 0.01, "sgd_momentum": 0.9, "weight_decay": 0.01}
    images = torch.randint(256, (4, *SHAPE)) / 255
    assert_exact(*observe(mlp(), [0, 1, 1, 2], images, batch_size=2, epochs=3, optimizer=optimizer))


def test_a_model_that_normalises_and_drops_out_is_solved():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.first = nn.Linear(300, 10), nn.Linear(192, 300)
            self.drop = nn.Dropout(0.2)

        def forward(self, images):
            return self.out(self.drop(self.first(3 * images.flatten(1) - 1).relu_()))

    assert_exact(*observe(Own(), [2, 9, 2, 4]))


def test_a_sum_of_clients_gives_all_their_images_and_labels():
    model, settings = mlp(), {"batch_size": 3, "optimizer": {"learning_rate": 0.01}}
    seen, images, labels = zip(
        *(observe(model, own, **settings) for own in ([1, 4, 4], [0, 7])), strict=True
    )
    observation = Observation.from_sum(seen)
    assert_exact(observation, torch.cat(images), torch.cat(labels))
    assert recover_labels(observation, observation.inputs).tolist() == [0, 1, 4, 4, 7]
    assert "sum of 2 clients" in " ".join(threat_model(observation))


def test_an_image_that_came_twice_is_found():
    images = torch.rand(2, *SHAPE)[[0, 1, 1]]
    found = attacks.invert(observe(mlp(), [1, 2, 2], images)[0])
    assert found.details["rank"] == 2
    assert torch.cdist(images.flatten(1), found.inputs.flatten(1)).amin(1).max() < 0.01


def test_a_custom_loss_needs_no_labels():
    model, images, targets = mlp(), torch.rand(3, *SHAPE), torch.randn(3, 10)
    mse_loss(model(images), targets).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    for granted in (None, targets):
        observation = Observation.from_gradient(
            model, gradient, ImageInput(SHAPE, 3), loss_fn=mse_loss, labels=granted
        )
        found = attacks.invert(observation, method="spear")
        scores = attacks.score_images(found, images, targets, mean_image=torch.tensor(0.5))
        assert scores["least_leaked_psnr"] > 60
    assert found.mismatch < 1e-8


REFUSALS = {
    "No linear layer": lambda: observe(
        nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), *mlp(width=10)[:2]), [1]
    ),
    "a weight and a bias": lambda: observe(mlp(bias=False), [1]),
    "needs a ReLU": lambda: observe(mlp(nn.Tanh), [1, 2]),
    "hides the rank": lambda: observe(mlp(), [1], optimizer={"optimizer": "adam"}),
    "up to 3 images": lambda: observe(mlp(width=4), [1] * 4),
    "has lost it": lambda: observe(mlp(), [1, 2], channel=Channel(compressor="sign")),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_by_name_it_says_why_it_does_not_apply(cause):
    with pytest.raises(InputError, match=cause):
        attacks.invert(REFUSALS[cause]()[0], method="closed-form")


def test_matching_takes_over_where_it_does_not_apply():
    found = attacks.invert(REFUSALS["needs a ReLU"]()[0], seconds=0.1)
    assert found.method != "closed-form"
    assert "needs a ReLU" in found.details["closed_form"]


def test_a_wrong_split_is_not_verified():
    observation, images, labels = observe(mlp(width=24), [1] * 16)
    found = attacks.invert(observation, method={"name": "closed-form", "rounds": 2})
    scores = attacks.score_images(found, images, labels, mean_image=torch.tensor(0.5))
    assert scores["least_leaked_psnr"] < 30
    assert not found.details["verified"]


def test_ctrl_c_ends_the_search_and_starts_no_other_attack(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt
        yield

    monkeypatch.setattr(reading, "splits", interrupt)
    found = attacks.invert(observe(mlp(), [1, 2, 3])[0])
    assert (found.method, found.details["interrupted"]) == ("closed-form", True)
    assert found.inputs.shape == (3, *SHAPE)


def test_it_repeats_and_changes_nothing():
    observation, *_ = observe(mlp(), [1, 2, 3])
    update, generator = copy.deepcopy(observation.update), torch.get_rng_state()
    assert torch.equal(attacks.invert(observation).inputs, attacks.invert(observation).inputs)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(observation.update, update, rtol=0, atol=0)
