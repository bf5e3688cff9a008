"""An attack keeps its time, and refuses what cannot fit in memory."""

import time
from dataclasses import replace

import pytest
import torch
import torch_geometric.nn as pyg
from graph_victims import CLASSES, WORDS, Stack, observe, private_graph
from ticking_clock import TICK
from torch import nn
from victims import gradient_victim, small_cnn, training_victim

import attacks
from attacks.attack import ATTACKS, Budget
from attacks.steps import as_one_step, sgd_response
from harness import Channel, GraphInput, ImageInput, InputError, LocalTraining, OptimizerConfig

MATCHING = ["matching", "dlg", "idlg", "inverting-gradients", "see-through", "sme"]


def work_clock(observation, seconds_an_image):
    """A clock that moves only as images pass through the model, or through a copy of it."""
    passed = []
    observation.model.register_forward_pre_hook(lambda _, args: passed.append(len(args[0])))
    return lambda: seconds_an_image * sum(passed)


def claiming(count, model=None, channel=None, **training):
    """A reply that is said to come from `count` images."""
    seen = training_victim(model or small_cnn(), 2, LocalTraining(), channel=channel)[0]
    return replace(seen, inputs=seen.inputs.with_count(count), training=LocalTraining(**training))


@pytest.mark.parametrize("name", MATCHING)
def test_a_large_message_keeps_its_time_and_says_what_it_left(name):
    wide = nn.Sequential(nn.Conv2d(3, 128, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4608, 4))
    seen = claiming(800, wide, Channel(compressor="topk"))
    budget = Budget(2, clock=work_clock(seen, 0.002))
    found = ATTACKS.build(name).run(seen, budget, 0)
    assert budget.elapsed() < 4
    assert (len(found.inputs), len(found.labels)) == (800, 800)
    assert "of the 800 images" in found.details["ignored"][-1]
    assert found.details["approximate"]
    assert (found.inputs[-1] == 0.5).all()


@pytest.mark.parametrize("name", ["matching", "idlg", "sme", "closed-form"])
def test_many_epochs_keep_the_time(name):
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(192, 60), nn.ReLU(), nn.Linear(60, 4))
    channel = None if name == "closed-form" else Channel(compressor="topk")
    seen = claiming(2, mlp, channel, epochs=50_000)
    budget = Budget(2, clock=work_clock(seen, 0.002))
    settings = {} if name == "closed-form" else {"iterations": 20}
    found = ATTACKS.build(name, **settings).run(seen, budget, 0)
    assert budget.elapsed() < 4
    is_replayed = found.details.get("route") != "surrogate"
    assert is_replayed == any("50,000 steps for one" in s for s in found.details["ignored"])


def test_a_time_that_one_image_cannot_keep_is_refused():
    seen = claiming(800)
    with pytest.raises(InputError, match="seconds: one iteration"):
        ATTACKS.build("idlg").run(seen, Budget(2, clock=work_clock(seen, 100)), 0)


def test_the_response_of_sgd_is_torchs():
    config = OptimizerConfig(optimizer="sgd", learning_rate=0.05)
    training = LocalTraining(optimizer=config, proximal_mu=0.3)
    weight = torch.tensor(2.0, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], 0.05, momentum=config.sgd_momentum, weight_decay=0.1)
    for _ in range(7):
        weight.grad = 0.7 + 0.3 * (weight - 2)
        optimizer.step()
    shrinkage, gain = sgd_response(training, 7, 0.1)
    assert 2 * shrinkage + 0.7 * gain == pytest.approx(2 - float(weight))
    one = as_one_step(claiming(2, optimizer="simple", epochs=30)).training
    assert one.optimizer.learning_rate == pytest.approx(30 * OptimizerConfig().learning_rate)


@pytest.mark.parametrize("method", [None, "idlg"])
def test_too_large_a_message_is_refused_before_the_model_runs(method):
    huge = replace(gradient_victim(small_cnn(), 1)[0], inputs=ImageInput((3, 10**5, 10**5)))
    for seen, remedy in (
        (claiming(6000), "--max-examples"),
        (claiming(10**9), "--max-examples"),
        (claiming(2, epochs=10**9), "--epochs"),
        (huge, "GiB.*--shape"),
    ):
        clock = work_clock(seen, 1)
        with pytest.raises(InputError, match=remedy):
            attacks.invert(seen, method=method)
        assert clock() == 0


def test_activations_and_replayed_steps_count_towards_the_memory(monkeypatch):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "1")
    wide = nn.Sequential(nn.Conv2d(3, 512, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    seen = gradient_victim(wide.append(nn.Linear(512, 4)), 1)[0]
    for inputs in (ImageInput((3, 8, 8), 4000), ImageInput((3, 1000, 1000))):
        with pytest.raises(InputError, match=r"GiB.*--max-examples"):
            attacks.invert(replace(seen, inputs=inputs))
    with pytest.raises(InputError, match=r"GiB.*--epochs"):
        attacks.invert(claiming(16, epochs=50_000), method="idlg")


def test_too_large_a_graph_is_refused():
    seen = observe(Stack(pyg.GCNConv(WORDS, 8), pyg.GCNConv(8, CLASSES)), *private_graph())
    for changes, method in (
        ({}, {"name": "graph-matching", "nodes": 10**6}),
        ({"labels": torch.zeros(10**6, dtype=torch.long)}, None),
        ({"inputs": GraphInput(10**12)}, None),
        ({"training": LocalTraining(epochs=10**9)}, None),
    ):
        with pytest.raises(InputError, match="--epochs"):
            attacks.invert(replace(seen, **changes), method=method)


def test_too_many_images_are_not_scored(monkeypatch):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "1")
    images, labels = torch.rand(20_000, 1, 2, 2), torch.zeros(20_000, dtype=torch.long)
    found = attacks.Reconstruction(images, labels, "test", 0.0)
    with pytest.raises(InputError, match="Scoring 20,000 images"):
        attacks.score_images(found, images, labels, mean_image=images.mean(0))


def test_a_budget_reads_wall_time_everywhere_but_in_the_tests():
    assert Budget(1).clock.stands_for is time.monotonic
    assert Budget(1).elapsed() == TICK
