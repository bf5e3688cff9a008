import pytest
import torch
from torch import nn
from victims import gain, gradient_victim, small_cnn, training_victim

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.priors import from_opponents, to_opponents
from harness import Channel, LocalTraining

LABELS = torch.tensor([0, 0, 1, 2, 2, 3])
STEPS = LocalTraining(optimizer={"learning_rate": 0.002}, batch_size=2)
VICTIMS = {
    "gradient": lambda: gradient_victim(pooled_cnn(), 6, labels=LABELS),
    "grey": lambda: gradient_victim(pooled_cnn(1), 6, channels=1, labels=LABELS),
    "steps": lambda: training_victim(pooled_cnn(), 6, STEPS, labels=LABELS),
    "clipped": lambda: gradient_victim(
        pooled_cnn(), 6, labels=LABELS, channel=Channel(defences=[{"name": "clip", "norm": 0.01}])
    ),
}


def pooled_cnn(channels=3):
    body = nn.Conv2d(channels, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(512, 4))


def run(observation, **settings):
    return GradientMatching(**settings).run(observation, Budget(None), 0)


def is_by_head(found):
    return any("the head says more" in sentence for sentence in found.details["ignored"])


@pytest.mark.parametrize("victim", VICTIMS)
def test_more_images_than_classes_come_back_from_the_head(victim):
    observation, images, labels = VICTIMS[victim]()
    found = run(observation, iterations=150)
    assert is_by_head(found)
    assert found.labels.sort().values.equal(labels)
    assert gain(found, images) > 3


def test_every_tensor_is_matched_where_the_head_would_not_do():
    crowded = gradient_victim(small_cnn(), 6)[0]
    assert is_by_head(run(crowded, iterations=1))
    assert not is_by_head(run(crowded, iterations=1, route="replay"))
    narrow = nn.Sequential(*small_cnn()[:-1], nn.Linear(512, 16), nn.ReLU(), nn.Linear(16, 4))
    top = Channel(compressor={"name": "topk", "ratio": 0.1})
    for observation, _, _ in (
        gradient_victim(small_cnn(), 4),
        gradient_victim(narrow, 6),
        gradient_victim(small_cnn(), 6, channel=top),
    ):
        assert not is_by_head(run(observation, iterations=1))


def test_opponent_colours_are_a_rotation_with_grey_on_one_axis():
    pixels = torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(from_opponents(to_opponents(pixels)), pixels)
    assert to_opponents(pixels[:, :1].expand(-1, 3, -1, -1))[:, 1:].abs().max() < 1e-6
