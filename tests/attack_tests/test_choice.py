import copy
import itertools

import pytest
import torch
from torch import nn
from victims import gradient_victim, score, small_cnn

import attacks
from attacks.attack import Budget
from attacks.images import modality
from attacks.images.matching import GradientMatching
from attacks.images.matching.descent import Descent
from attacks.images.matching.guess import Targets
from attacks.images.matching.problem import Problem
from attacks.images.matching.simulation import Simulation
from attacks.layers.closed_form import ClosedForm
from harness import Channel, Observation

NOISE = Channel(defences=[{"name": "noise", "std": 1e-3}])


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 60), nn.ReLU(), nn.Linear(60, 4))


def test_every_stage_reads_the_budgets_clock(monkeypatch):
    clocks, ticks = [], itertools.count()
    for attack, stage in ((ClosedForm, "read"), (GradientMatching, "run")):

        def run(self, observation, budget, *seed, own=getattr(attack, stage)):  # noqa: B008
            clocks.append(budget.clock)
            return own(self, observation, budget, *seed)

        monkeypatch.setattr(attack, stage, run)
    budget = Budget(0.2, clock=lambda: next(ticks) / 100)
    attacks.MODALITIES.build("images").attack(gradient_victim(small_cnn(), 1)[0], budget, 0)
    assert clocks == [budget.clock] * 2


def test_ctrl_c_before_matching_starts_keeps_the_closed_form(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(GradientMatching, "run", interrupt)
    found = attacks.invert(gradient_victim(mlp(), 1, channel=NOISE)[0])
    assert found.method == "closed-form"
    assert (found.details["verified"], found.details["interrupted"]) == (False, True)


def test_a_loss_whose_targets_cannot_be_guessed_keeps_its_images(monkeypatch):
    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets[:, 2, 1])

    monkeypatch.setattr(modality, "GradientMatching", lambda: GradientMatching(iterations=280))
    labels = torch.ones(1, 3, 2, dtype=torch.long)
    observation, images, _ = gradient_victim(mlp(), 1, labels=labels, loss_fn=loss, channel=NOISE)
    found = attacks.invert(observation)
    assert found.method == "matching"
    assert score(found, images) > 20


def test_the_closed_form_follows_its_seed_alone():
    observation, generator = gradient_victim(mlp(), 3)[0], torch.get_rng_state()
    first, again = (ClosedForm(rounds=1).run(observation, Budget(None), 0) for _ in range(2))
    assert torch.equal(first.inputs, again.inputs)
    assert torch.equal(torch.get_rng_state(), generator)


def test_comparing_the_attacks_leaves_train_mode_statistics_alone(monkeypatch):
    monkeypatch.setattr(modality, "GradientMatching", lambda: GradientMatching(iterations=2))
    model = nn.Sequential(*mlp()[:3], nn.Unflatten(1, (6, 10)), nn.BatchNorm1d(6), nn.Flatten())
    observation = gradient_victim(model.append(nn.Linear(60, 4)), 1, channel=NOISE)[0]
    before = copy.deepcopy(observation.model.state_dict())
    attacks.invert(observation)
    torch.testing.assert_close(observation.model.state_dict(), before, rtol=0, atol=0)


class Residual(nn.Module):
    """A skip connection, in-place ReLUs, and a block that runs twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Linear(512, 4)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.block[1].running_mean.normal_(0, 0.2)
        self.block[1].running_var.uniform_(0.5, 2)

    def forward(self, images):
        values = self.stem(images).relu_()
        for _ in range(2):
            branch = self.block(values).clone()
            branch += values
            values = branch.relu_()
        return self.head(values.flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_folded_and_traced_iteration_is_the_plain_one(dtype):
    seen, images, labels = gradient_victim(Residual().eval(), 1)
    update = {name: tensor.to(dtype) for name, tensor in seen.update.items()}
    problem = Problem(Observation.from_gradient(seen.model.to(dtype), update, seen.inputs))
    simulation = Simulation(problem, "replay", Targets.LABELS, lean=True)
    assert "block.1.weight" not in simulation.target
    made = simulation(simulation.start(images.to(dtype), labels))[0]
    torch.testing.assert_close(made, simulation.target, atol=1e-5, rtol=1e-4)

    generator = torch.Generator().manual_seed(0)
    descent = Descent(problem, simulation, problem.noise(generator), labels)
    descent.trace(generator)
    assert descent.state.notes["traced"]
    for _ in range(3):
        descent.step(0.1, 0.3, 0.0)
    fast, descent._evaluate = descent._evaluation(), descent._gradients
    for got, want in zip(fast, descent._evaluation(), strict=True):
        assert (got - want).norm() <= 1e-4 * want.norm()
