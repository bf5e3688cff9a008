import pytest
import torch
from victims import gain, gradient_victim, small_cnn, training_victim

import attacks
from attacks.images.matching.guess import Targets
from attacks.images.matching.problem import Problem
from attacks.images.matching.signs import as_signs, shows_signs, with_derivative_of
from attacks.images.matching.simulation import Simulation, squared_distance
from harness import Channel, LocalTraining, OptimizerConfig

SIGN = Channel(compressor="sign")


def adam(**settings):
    return LocalTraining(
        optimizer=OptimizerConfig(optimizer="adam", learning_rate=1e-3), **settings
    )


def run(seen, **settings):
    return attacks.invert(seen, method={"name": "matching", "iterations": 100} | settings)


def test_signs_are_told_by_the_message():
    assert shows_signs(gradient_victim(small_cnn(), 2, channel=SIGN)[0])
    for other in ("dense", {"name": "quantize", "bits": 2}, {"name": "topk", "ratio": 0.1}):
        assert not shows_signs(
            gradient_victim(small_cnn(), 2, channel=Channel(compressor=other))[0]
        )


def test_the_pull_is_that_of_a_hinge_on_the_gradient_at_a_fixed_size():
    gradient, signs = torch.randn(50, requires_grad=True), torch.randn(50).sign()
    update = {"w": gradient}
    arrived = with_derivative_of(as_signs(update, {"w": signs}), update)["w"]
    squares = (arrived - signs).square().sum()
    hinge = 4 * (-signs * gradient / gradient.abs().mean()).relu().sum()
    torch.testing.assert_close(*(torch.autograd.grad(one, gradient) for one in (squares, hinge)))


def test_signs_are_inverted_better_than_naively():
    seen, images, _ = gradient_victim(small_cnn(), 2, channel=SIGN)
    assert gain(run(seen), images) > max(gain(run(seen, channel_aware=False), images), 5)


@pytest.mark.parametrize("route", ["replay", "surrogate"])
def test_adams_epochs_are_inverted_by_either_route(route):
    seen, images, _ = training_victim(small_cnn(), 2, adam(epochs=3))
    assert gain(run(seen, route=route), images) > 5


def test_a_lent_derivative_leaves_the_update_and_the_statistics_exact():
    model = small_cnn(norm=True).train()
    model[0].bias = None  # BatchNorm leaves it only rounding errors, which Adam would magnify.
    seen, images, labels = training_victim(model, 4, adam(batch_size=2), statistics=True)
    simulation = Simulation(
        Problem(seen), "replay", Targets.LABELS, statistics="granted", straight_through=True
    )
    update, residuals = simulation(simulation.start(images.requires_grad_(), labels))
    assert squared_distance(update, simulation.target) < 1e-5
    assert all(t.requires_grad and t.abs().max() < 1e-5 for t in residuals.values())
