import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from victims import examples_of, gain, score, small_cnn, smooth_images, training_victim

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.batch_norm import _WhitenedMetric
from attacks.images.matching.guess import Targets
from attacks.images.matching.problem import Problem
from attacks.images.matching.simulation import Simulation
from harness import LocalTraining, Observation


def deep_cnn(depth=5):
    layers = []
    for channels in [3] + [16] * (depth - 1):
        layers += [nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


def replayed(seen):
    return Simulation(Problem(seen), "replay", Targets.LABELS, statistics="granted")


def run(seen, iterations):
    return GradientMatching(iterations=iterations).run(seen, Budget(None), 0)


def test_the_whitened_distance_vanishes_at_the_truth_alone():
    training = LocalTraining(batch_size=2)
    seen, images, labels = training_victim(deep_cnn(2), 4, training, statistics=True)
    simulation = replayed(seen)
    metric = _WhitenedMetric(Problem(seen), simulation, {})
    wrong = simulation(simulation.start(smooth_images(4), labels))
    metric.sample(wrong[0])
    metric.refresh()
    right = metric.residuals(*simulation(simulation.start(images, labels)))
    assert len(right) == metric.blocks == metric.first_layer + 2
    assert max(block.norm() for block in right) < 1e-2
    assert min(block.norm() for block in metric.residuals(*wrong)) > 1e-2


@pytest.mark.parametrize("momentum", [0.1, None])
def test_standardised_statistics_compare_the_batches_themselves(momentum):
    model = small_cnn(norm=True).train()
    model[1].momentum = momentum
    model[1].running_mean.normal_()
    seen, images, labels = training_victim(model, 4, LocalTraining(batch_size=4), statistics=True)
    simulation, other = replayed(seen), smooth_images(4) / 2
    (found,) = simulation.statistics.standardised(simulation(simulation.start(other, labels))[1])
    (own_variance, own_mean), (variance, mean) = (
        torch.var_mean(model[0](seen.inputs.normalise(pixels)), (0, 2, 3))
        for pixels in (images, other)
    )
    expected = torch.cat([(mean - own_mean) / own_variance.sqrt(), (variance / own_variance).log()])
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def test_a_deep_network_in_train_mode_gives_its_batch_away():
    seen, images, _ = training_victim(deep_cnn(), 2, LocalTraining(batch_size=2), statistics=True)
    assert gain(run(seen, 120), images) > 10


def test_only_granted_statistics_give_the_exposure():
    model, examples, training = deep_cnn(2), examples_of(2), LocalTraining(batch_size=2)
    examples = replace(examples, images=0.1 + 0.3 * examples.images)
    client = copy.deepcopy(model)
    training.run(client, examples)
    granted, withheld = (
        run(
            Observation.from_weights(model, client, examples.inputs, training, statistics=given), 60
        )
        for given in (True, False)
    )
    assert abs(granted.inputs.mean() - examples.images.mean()) < 0.01
    assert abs(granted.inputs.std() / examples.images.std() - 1) < 0.1
    assert score(granted, examples.images) > score(withheld, examples.images) + 5
    assert not withheld.details["statistics"]


def test_a_norm_that_never_runs_does_not_hide_the_first_layer():
    model = small_cnn(norm=True).train()
    model[0].add_module("idle", nn.BatchNorm2d(3).requires_grad_(False))
    seen, _, labels = training_victim(model, 2, LocalTraining(batch_size=2), statistics=True)
    simulation = replayed(seen)
    residuals = simulation(simulation.start(smooth_images(2), labels))[1]
    first, idle = simulation.statistics.standardised(residuals)
    assert (len(first), len(idle)) == (16, 6)
    assert first.all()
    assert not idle.any()
