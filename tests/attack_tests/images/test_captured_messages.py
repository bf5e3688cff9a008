"""Messages of real federations, whose clients have code or a task of their own."""

import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot
from victims import gain, smooth_images

import attacks
import harness
import scenarios
from attacks.replay import Replay
from harness.algorithms.algorithm import ALGORITHMS
from scenarios.runs.captures import load_truth


class Mirror(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs.flip(-1), targets


class SmoothLabels(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs, 0.8 * one_hot(targets, 4) + 0.05


class NextLabel(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs, (targets + 1) % 4


class ThroughNumpy(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return torch.from_numpy(inputs.numpy().round(2)), targets


class Checkered(harness.Defence):
    def defend_gradient(self, gradient, step):
        return {
            name: (grad.view(-1) * (-1) ** torch.arange(grad.numel())).view_as(grad)
            for name, grad in gradient.items()
        }


class Reversed(harness.Defence):
    def apply(self, update, generator):
        return self.decode_update(update)

    def decode_update(self, update):
        return {name: tensor.flip(0) for name, tensor in update.items()}


class ReversedWithStandIn(Reversed):
    def stand_in(self, update):
        return self.decode_update(update)


class Corrected(harness.ClientAlgorithm):
    def initial_extras(self, weights):
        return {name: torch.full_like(weight, 0.05) for name, weight in weights.items()}

    def client_update(self, broadcast, state, examples, context):
        def corrected(weights, gradient):
            return {name: grad + broadcast.extras[name] for name, grad in gradient.items()}

        update = context.train(broadcast.weights, examples, corrected)
        return harness.ClientResult(update, extras={name: 3 * t for name, t in update.items()})


class Pictures(harness.Dataset):
    kind: str = "classes"

    def load(self, root):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            images = smooth_images(8)
        rows = torch.arange(8)
        targets, names = {
            "classes": (rows % 4, "abcd"),
            "binary": (rows % 2, "ab"),
            "regression": (300.0 + 20 * rows, ""),
            "multilabel": (torch.stack([rows % 2, rows // 2 % 2, rows // 4], 1).float(), ""),
        }[self.kind]
        return harness.ImageData.of((images, targets), (images, targets), list(names))


def cnn(classes):
    return nn.Sequential(nn.Conv2d(3, 10, (3, 1)), nn.Tanh(), nn.Flatten(), nn.Linear(480, classes))


def mlp(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 60), nn.ReLU(), nn.Linear(60, classes))


@pytest.fixture
def captured(tmp_path, monkeypatch):
    """A client's message, with the pixels and targets behind it."""
    monkeypatch.setattr(harness.DEFENCES, "_registered", dict(harness.DEFENCES._classes))
    monkeypatch.setitem(ALGORITHMS._registered, "corrected", Corrected)

    def capture(kind="classes", model=cnn, count=1, **settings):
        for defence in settings.get("defences", ()):
            if isinstance(defence, harness.Defence):
                harness.DEFENCES.register(type(defence).__name__)(type(defence))
        config = harness.FederationConfig(
            dataset=Pictures(kind=kind),
            task="classification" if kind == "classes" else kind,
            model=model,
            clients=2,
            rounds=1,
            max_examples=count,
            training={"optimizer": {"learning_rate": 0.01}, "batch_size": 1},
            capture={"rounds": [1]},
            **settings,
        )
        run = scenarios.federate(config, tmp_path / "run")
        (file,) = run.observations()
        truth, _ = load_truth(run, file.stem)
        outputs = {"classes": 4, "multilabel": 3}.get(kind, 1)
        return (
            harness.Observation.load(file, model=model(outputs)),
            truth["inputs"],
            truth["labels"],
        )

    return capture


def attack(seen, name="matching", iterations=60):
    return attacks.invert(seen, method={"name": name, "iterations": iterations})


OWN_CODE = {
    "batch": {"defences": [Mirror()]},
    "gradient": {"defences": [Checkered()]},
    "decoded": {"defences": [Reversed()]},
    "decoded top-k": {
        "defences": [ReversedWithStandIn()],
        "compressor": {"name": "topk", "ratio": 0.5},
    },
    "extras": {"strategy": "corrected", "defences": [{"name": "clip", "norm": 0.05}]},
}


@pytest.mark.parametrize("case", OWN_CODE)
def test_the_truth_replays_to_the_message_and_is_found(captured, case):
    seen, images, labels = captured(**OWN_CODE[case])
    replayed = Replay(seen)(harness.ImageExamples(images, labels, seen.inputs))
    torch.testing.assert_close(replayed, seen.update, atol=1e-6, rtol=1e-3)
    found = attack(seen)
    assert gain(found, images) > 5
    assert found.details["approximate"]
    for name in ("dlg", "idlg", "inverting-gradients", "see-through", "sme"):
        assert attack(seen, name, iterations=2).inputs.isfinite().all()


@pytest.mark.parametrize("defence", [SmoothLabels, NextLabel, ThroughNumpy])
def test_a_defence_that_reads_labels_or_has_no_derivative_hides_no_image(captured, defence):
    seen, images, _ = captured(defences=[defence()])
    found = attack(seen)
    assert gain(found, images) > 10
    if defence is NextLabel:
        assert found.details["ignored"] == [
            f"It did not model the defence {defence.__name__.lower()!r}."
        ]
    for name in ("dlg", "idlg"):
        assert attack(seen, name, iterations=2).inputs.isfinite().all()


def test_the_closed_form_does_not_take_a_defended_batch_for_the_clients(captured):
    seen, _, _ = captured(model=mlp, defences=[Mirror()])
    assert not attacks.invert(seen, method="closed-form").details["verified"]


@pytest.mark.parametrize("model", [cnn, mlp])
@pytest.mark.parametrize("kind", ["binary", "regression", "multilabel"])
def test_each_task_gives_its_targets_back_in_their_own_form(captured, kind, model):
    seen, images, targets = captured(kind, model)
    found = attack(seen, iterations=150) if model is cnn else attacks.invert(seen)
    assert gain(found, images) > 15
    torch.testing.assert_close(found.labels, targets, atol=0, rtol=0.01)


@pytest.mark.parametrize("kind", ["binary", "regression", "multilabel"])
def test_each_task_over_two_steps(captured, kind):
    seen, images, targets = captured(kind, count=2)
    found = attack(seen)
    assert (found.labels.dtype, found.labels.shape) == (targets.dtype, targets.shape)
    assert gain(found, images) > 0
    if kind == "binary":
        assert found.labels.sum() == targets.sum()
