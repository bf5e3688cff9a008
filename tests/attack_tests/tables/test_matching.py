import itertools

import pytest
import torch
from table_victims import mixed, numbers, victim
from torch import nn
from torch.nn.functional import cross_entropy

import attacks
import harness
from attacks.attack import Budget
from attacks.tables.surrogate import SurrogateReLU
from harness import TASKS, Defence, InputError, Observation, TableInput
from harness.channel.channel import Channel
from harness.training.local import one_gradient

QUICK = {"name": "table-matching", "restarts": 1, "iterations": 100}
CASES = {
    "top-k": {"channel": Channel(compressor={"name": "topk", "ratio": 0.3})},
    "tanh": {"activation": nn.Tanh},
    "adam": {"training": {"optimizer": {"optimizer": "adam", "learning_rate": 1e-3}}},
    "steps, labels granted": {"training": {"batch_size": 2}, "grant": True},
}


@pytest.mark.parametrize("case", CASES)
def test_most_cells_come_back(case):
    rows, inputs = mixed(4)
    observation, labels = victim(rows, inputs, widths=(64,), **CASES[case])
    found = attacks.invert(observation, method=QUICK)
    scores = attacks.score_table(found, rows, labels, pool=mixed(200)[0])
    assert scores["cell_accuracy"] > 0.85 > 0.5 > scores["baseline_cell_accuracy"]
    assert scores["label_accuracy"] == 1
    assert set(found.inputs[:, 2:].unique().tolist()) == {0, 1}


def test_it_takes_over_where_rows_outnumber_features():
    rows, inputs = numbers(5, 4)
    found = attacks.invert(victim(rows, inputs, widths=(64,))[0])
    assert "up to 4 rows" in found.details["closed_form"]
    assert torch.cdist(rows, found.inputs).amin(1).max() < 0.01


def test_it_repeats_and_keeps_to_the_bounds():
    observation, _ = victim(torch.rand(3, 5), TableInput(5, 3, bounds=(0, 1)))
    first, again = (attacks.invert(observation, method=QUICK | {"iterations": 9}) for _ in "12")
    assert torch.equal(first.inputs, again.inputs)
    assert 0 <= first.inputs.min() <= first.inputs.max() <= 1


def test_it_keeps_its_time_and_says_what_that_cost():
    observation, _ = victim(*numbers(2), widths=(8,), training={"batch_size": 1, "epochs": 60})
    ticks = itertools.count()
    budget = Budget(1.0, clock=lambda: next(ticks) / 100)
    found = attacks.TableMatching().run(observation, budget, 0)
    assert budget.elapsed() < 1.2
    assert "120 steps for one" in found.details["ignored"][0]


def test_ctrl_c_returns_the_best_so_far():
    def interrupt(done):
        if 0.05 < done < 1:
            raise KeyboardInterrupt

    found = attacks.invert(victim(*numbers(3))[0], method=QUICK, progress=interrupt)
    assert found.details["interrupted"]
    assert found.inputs.shape == (3, 12)


def test_too_much_is_refused(monkeypatch):
    model = nn.Linear(12, 2)
    gradient = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    with pytest.raises(InputError, match="up to 4,096"):
        attacks.invert(Observation.from_gradient(model, gradient, TableInput(12, 10**9)))
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "0.001")
    with pytest.raises(InputError, match="An attack on 4,000 rows"):
        attacks.invert(Observation.from_gradient(model, gradient, TableInput(12, 4000)))


@pytest.mark.parametrize("inplace", [False, True])
def test_the_surrogate_changes_only_the_second_derivative(inplace):
    values = torch.randn(50, requires_grad=True)
    with SurrogateReLU():
        result = nn.ReLU(inplace)(values.clone())
    (first,) = torch.autograd.grad(result.sum(), values, create_graph=True)
    torch.testing.assert_close((result, first), (values.relu(), (values > 0).float()))
    assert (torch.autograd.grad(first.sum(), values)[0][values.abs() < 1] > 0).all()


class Smoothed(Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs, 0.9 * nn.functional.one_hot(targets, 5) + 0.02


class ThroughNumPy(Defence):
    def defend_batch(self, inputs, targets, generator):
        return torch.from_numpy(inputs.numpy().round(2)), targets


class Halved(Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs / 2, targets


@pytest.mark.parametrize("defence", [Smoothed(), ThroughNumPy(), Halved()], ids=repr)
def test_a_defence_of_the_batch_is_replayed_or_named(defence):
    (rows, inputs), labels = mixed(3), torch.tensor([0, 2, 4])
    model = nn.Sequential(nn.Linear(27, 64), nn.ReLU(), nn.Linear(64, 5))
    batch, targets = defence.defend_batch(rows, labels, None)
    nn.functional.cross_entropy(model(batch), targets).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    seen = Observation.from_gradient(model, gradient, inputs, channel=Channel(defences=[defence]))
    found = attacks.invert(seen, method=QUICK | {"restarts": 3})
    assert attacks.score_table(found, rows, labels, pool=mixed(200)[0])["cell_accuracy"] > 0.85
    assert bool(found.details["ignored"]) == isinstance(defence, Smoothed)


class Huber(TASKS["regression"]):
    def loss(self, outputs, targets):
        return nn.functional.huber_loss(outputs[:, 0], (targets - self.mean[0]) / self.std[0])


def test_targets_come_back_in_their_units_under_a_loss_that_flattens():
    (rows, inputs), targets = numbers(3), torch.tensor([185e3, 204e3, 220e3])
    model = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    model, task = model.append(nn.Linear(64, 1)), Huber(mean=2e5, std=5e4)
    task(model(rows), targets).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    found = attacks.invert(Observation.from_gradient(model, gradient, inputs, loss_fn=task))
    torch.testing.assert_close(found.labels.sort().values, targets, atol=500, rtol=0)


def test_soterias_mask_is_read_off_the_message():
    rows, channel = torch.randn(2, 12), harness.Channel(defences=["soteria"])
    examples = harness.TableExamples(rows, torch.arange(2), harness.TableInput(12))
    model = harness.MODELS.build("mlp", widths=[64, 64]).build(examples.inputs, 5)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradient = one_gradient(model, weights, examples, cross_entropy, channel.defences)
    seen = harness.Observation.from_gradient(
        model, gradient, examples.description(), channel=channel
    )
    found = attacks.invert(seen, method={"name": "table-matching", "iterations": 150})
    assert torch.cdist(rows, found.inputs).min(1).values.max() < 0.1
