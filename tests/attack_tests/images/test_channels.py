import pytest
from victims import gain, gradient_victim, score, small_cnn

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.guess import Targets
from attacks.images.matching.problem import Problem
from attacks.images.matching.simulation import Simulation, squared_distance
from harness import Channel

CHANNELS = {
    "topk": Channel(compressor={"name": "topk", "ratio": 0.1}),
    "topk-per-tensor": Channel(compressor={"name": "topk", "ratio": 0.1, "per_tensor": True}),
    "randk": Channel(compressor={"name": "randk", "ratio": 0.2}),
    "quantize": Channel(compressor={"name": "quantize", "bits": 2}),
    "sign": Channel(compressor="sign"),
    "lowrank": Channel(compressor={"name": "lowrank", "rank": 1}),
    "clip": Channel(defences=[{"name": "clip", "norm": 0.1}]),
}


def attack(observation, **settings):
    return GradientMatching(iterations=100, **settings).run(observation, Budget(None), 0)


@pytest.mark.parametrize("name", CHANNELS)
def test_only_the_aware_distance_vanishes_at_the_true_data(name):
    observation, images, labels = gradient_victim(small_cnn(), 2, channel=CHANNELS[name])

    def distance(channel_aware):
        problem = Problem(observation)
        simulation = Simulation(problem, "replay", Targets.LABELS, channel_aware=channel_aware)
        update, _ = simulation(simulation.start(images, labels))
        return squared_distance(update, simulation.target)

    assert distance(channel_aware=True) < 1e-8
    assert distance(channel_aware=False) > 0.01


@pytest.mark.parametrize("name", ["topk", "randk"])
def test_knowing_the_channel_beats_the_naive_attack(name):
    observation, images, _ = gradient_victim(small_cnn(), 1, channel=CHANNELS[name])
    aware, naive = attack(observation), attack(observation, channel_aware=False)
    assert score(aware, images) > score(naive, images) + 2
    assert (aware.details["channel_aware"], naive.details["channel_aware"]) == (True, False)


@pytest.mark.parametrize(("name", "least"), [("clip", 10), ("quantize", 6)])
def test_the_image_shows_through(name, least):
    observation, images, _ = gradient_victim(small_cnn(), 1, channel=CHANNELS[name])
    assert gain(attack(observation), images) > least


def test_signs_alone_are_fitted_and_give_the_label():
    observation, _, labels = gradient_victim(small_cnn(), 1, channel=CHANNELS["sign"])
    start = GradientMatching(iterations=1).run(observation, Budget(None), 0)
    found = attack(observation)
    assert found.mismatch < start.mismatch / 2
    assert found.labels.tolist() == labels.tolist()


def test_the_prior_does_not_fade_under_noise():
    channel = Channel(defences=[{"name": "noise", "std": 0.3}])
    observation, images, _ = gradient_victim(small_cnn(), 1, channel=channel)
    aware, naive = attack(observation), attack(observation, channel_aware=False)
    assert score(aware, images) > score(naive, images) + 1
