import copy
import itertools
import json

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from victims import gain, gradient_victim, score, small_cnn, smooth_images, training_victim

from attacks.attack import ATTACKS, Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.descent import Descent
from attacks.images.matching.lbfgs import minimise
from attacks.images.matching.priors import roughness, roughness_gradient
from attacks.images.matching.search import Pace
from attacks.images.matching.tracing import traced
from harness import ImageInput, InputError, LocalTraining, Observation
from harness.core.errors import RunError


def run(observation, name="matching", seed=0, budget=None, **settings):
    return ATTACKS.build(name, **settings).run(observation, budget or Budget(None), seed)


def test_no_iteration_is_recorded_where_that_would_use_up_the_budget(monkeypatch):
    recorded = []
    monkeypatch.setattr(Descent, "trace", lambda *_: recorded.append(True))
    monkeypatch.setattr(Pace, "expected_steps", lambda *_: 10_000)

    def is_recorded(observation, ticks):
        recorded.clear()
        run(observation, iterations=10, budget=Budget(ticks, clock=itertools.count().__next__))
        return bool(recorded)

    plain, private = (
        training_victim(small_cnn(), 2, LocalTraining(rule=rule))[0] for rule in ("plain", "dp-sgd")
    )
    assert is_recorded(plain, 1000)
    assert not is_recorded(private, 1000)
    assert not is_recorded(plain, 100)


def test_the_default_rebuilds_a_batch_and_its_labels():
    observation, images, labels = gradient_victim(small_cnn(), 2)
    found = run(observation, iterations=300)
    assert score(found, images) > 30
    assert sorted(found.labels.tolist()) == sorted(labels.tolist())
    assert found.details["traced"]
    assert not found.details["approximate"]
    json.dumps(found.details, allow_nan=False)


@pytest.mark.parametrize("name", ["dlg", "idlg", "inverting-gradients", "see-through"])
def test_published_attacks_rebuild_one_image(name):
    observation, images, labels = gradient_victim(small_cnn(nn.Tanh), 1)
    found = run(observation, name, iterations=80)
    assert score(found, images) > 25
    assert (found.method, found.labels.tolist()) == (name, labels.tolist())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_cnn(channels=1)[:-1]
        self.digit, self.parity = nn.Linear(512, 4), nn.Linear(512, 2)

    def forward(self, images):
        features = self.body(images)
        return {"digit": self.digit(features), "parity": self.parity(features)}


def two_head_loss(outputs, targets):
    digit = cross_entropy(outputs["digit"], targets[:, 0], label_smoothing=0.1)
    return digit + 0.5 * cross_entropy(outputs["parity"], targets[:, 1])


def test_a_grey_8x8_input_with_two_heads_and_a_custom_loss():
    labels = torch.tensor([[3, 1]])
    observation, images, _ = gradient_victim(
        TwoHeads(), 1, channels=1, labels=labels, loss_fn=two_head_loss
    )
    found = run(observation, iterations=150)
    assert score(found, images) > 30
    assert torch.equal(found.labels, labels)


def test_regression_targets_are_found():
    targets = torch.tensor([[1.5, -0.7, 0.2, 0.9]])
    observation, images, _ = gradient_victim(small_cnn(), 1, labels=targets, loss_fn=mse_loss)
    found = run(observation, iterations=150)
    assert score(found, images) > 28
    assert torch.allclose(found.labels, targets, atol=0.2)


def test_labels_are_found_without_a_linear_head():
    model = nn.Sequential(*small_cnn()[:-2], nn.Conv2d(8, 4, 8), nn.Flatten())
    observation, images, labels = gradient_victim(model, 1)
    found = run(observation, iterations=150)
    assert score(found, images) > 28
    assert torch.equal(found.labels, labels)


def test_a_seed_repeats_and_nothing_outside_changes():
    observation, _, _ = gradient_victim(small_cnn(norm=True).train(), 2)
    model, update = copy.deepcopy((observation.model.state_dict(), observation.update))
    generator = torch.get_rng_state()
    first, again, other = (run(observation, seed=seed, iterations=5) for seed in (0, 0, 1))
    assert torch.equal(first.inputs, again.inputs)
    assert not torch.equal(first.inputs, other.inputs)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(observation.model.state_dict(), model, rtol=0, atol=0)
    torch.testing.assert_close(observation.update, update, rtol=0, atol=0)


def test_a_budget_covers_all_the_restarts():
    observation, _, _ = gradient_victim(small_cnn(), 1)
    ticks, shares = itertools.count(), []
    budget = Budget(0.6, shares.append, clock=lambda: next(ticks) / 100)
    found = run(observation, budget=budget, restarts=2)
    assert 0.45 < budget.elapsed() <= 0.62
    assert len(found.details["restarts"]) == 2
    assert found.mismatch == min(found.details["restarts"])
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_a_close_enough_fit_stops_early():
    observation, _, _ = gradient_victim(small_cnn(), 1)
    found = run(observation, iterations=200, restarts=3, tolerance=0.1)
    assert found.mismatch <= 0.1
    assert found.details["iterations"] < 200


@pytest.mark.parametrize("name", ["matching", "idlg", "inverting-gradients"])
def test_ctrl_c_returns_the_best_so_far(name):
    observation, _, _ = gradient_victim(small_cnn(nn.Tanh), 1)

    def interrupt(share):
        if 0.5 < share < 1:
            raise KeyboardInterrupt

    found = run(observation, name, budget=Budget(None, interrupt), iterations=20, restarts=2)
    assert found.details["interrupted"] is True
    assert found.details["iterations"] == 21
    assert torch.equal(found.inputs, run(observation, name, iterations=20).inputs)


def test_lbfgs_solves_a_quadratic_that_outlasts_its_memory():
    point, curvatures = torch.ones(300).double(), torch.logspace(-4, 0, 300).double()
    steps = minimise(lambda: (curvatures @ point**2 / 2, [curvatures * point]), [point])
    assert len(list(itertools.islice(steps, 1000))) > 100
    assert point.abs().max() < 1e-3


def test_ctrl_c_in_a_line_search_leaves_the_accepted_point():
    point = torch.ones(3)

    def objective():
        if (point != 1).any():
            raise KeyboardInterrupt
        return point.sum(), [torch.ones(3)]

    with pytest.raises(KeyboardInterrupt):
        next(minimise(objective, [point]))
    assert point.tolist() == [1, 1, 1]


def test_the_prior_does_not_bias_the_fit_of_a_smooth_network():
    observation, images, _ = gradient_victim(small_cnn(nn.Tanh), 1)
    assert score(run(observation, iterations=200), images) > 60


def poisoned(restarts, step=3):
    numbers = itertools.count()

    class Poisoned(GradientMatching):
        def search(self, problem, pace, generator):
            is_poisoned = next(numbers) in restarts
            for state in super().search(problem, pace, generator):
                if is_poisoned and pace.steps == step:
                    state.guess.pixels[0, 0, 0, 0] = torch.nan
                yield state

    return Poisoned(iterations=30, restarts=3)


def test_a_restart_that_ends_in_nan_is_passed_over():
    observation, _, _ = gradient_victim(small_cnn(), 1)
    found = poisoned({0}).run(observation, Budget(None), 0)
    failed, *others = found.details["restarts"]
    assert failed is None
    assert found.mismatch == min(others)
    assert found.inputs.isfinite().all()
    with pytest.raises(RunError, match="NaN"):
        poisoned(range(9)).run(observation, Budget(None), 0)


def test_what_was_reached_before_nan_is_kept():
    observation, images, _ = gradient_victim(small_cnn(), 1)
    found = poisoned(range(9), step=27).run(observation, Budget(None), 0)
    assert set(found.details["restarts"]) == {None}
    assert found.mismatch < 0.05
    assert gain(found, images) > 3


def test_bad_input_is_refused():
    observation, _, _ = gradient_victim(small_cnn(), 1)
    model, update = observation.model, observation.update
    zeros = {name: 0 * tensor for name, tensor in update.items()}
    with pytest.raises(InputError, match="all zeros"):
        run(Observation.from_gradient(model, zeros, observation.inputs))
    with pytest.raises(InputError, match="cannot run on images of shape"):
        run(Observation.from_gradient(model, update, ImageInput((3, 9, 9))))
    with pytest.raises(InputError, match="between 0 and 3"):
        run(Observation.from_gradient(model, update, observation.inputs, labels=torch.tensor([4])))
    with pytest.raises(InputError, match="one gradient"):
        run(observation, "sme")
    with pytest.raises(InputError, match="route"):
        run(observation, route="surrogate")


@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 1, 6), (2, 3, 3)])
def test_the_priors_gradient_is_autograds(shape):
    pixels = torch.rand(2, *shape, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(roughness(pixels), pixels)
    torch.testing.assert_close(roughness_gradient(pixels.detach()), expected)


def test_tracing_keeps_results_and_gives_up_on_a_branch():
    weight = torch.rand(8, 8)
    sample, other, third = ([image] for image in smooth_images(3))

    def accumulating(image):
        total = (2 * weight).clone()
        total[0].add_(image[0, 0])
        return [image @ total + torch.zeros_like(image)]

    def branching(image):
        return [image if image.tolist() == sample[0].tolist() else -image]

    fast = traced(accumulating, sample, other)
    torch.testing.assert_close(fast(*third), accumulating(*third))
    assert traced(branching, sample, other) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_image_large_enough_for_coarse_steps(dtype):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2240, 4)).to(dtype)
    image = nn.functional.interpolate(smooth_images(1), (16, 22), mode="bilinear")
    cross_entropy(model((4 * image - 2).to(dtype)), torch.tensor([2])).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    inputs = ImageInput((3, 16, 22), mean=0.5, std=0.25)
    found = run(Observation.from_gradient(model, gradient, inputs), iterations=60)
    assert gain(found, image) > 8
