"""A model that cannot fit is refused before it is built, with the setting to change."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import GAT, GATClassifier, GraphInput, ImageInput, InputError
from harness.core.randomness import derive_seed
from harness.models.architecture import Blueprint

SMALL = ImageInput((3, 32, 32))


@pytest.fixture(autouse=True)
def _limit(monkeypatch):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "1")


@pytest.mark.parametrize(
    ("architecture", "inputs", "classes", "named"),
    [
        ({"name": "mlp", "widths": [10**9]}, SMALL, 10, r"model.widths \(1000000000\)"),
        ({"name": "mlp", "widths": [10**30]}, SMALL, 10, "model.widths"),
        ({"name": "mlp", "widths": [2000] * 100}, SMALL, 10, "model.widths"),
        ({"name": "resnet56", "width": 256}, SMALL, 10, "model.width"),  # Each layer would fit.
        *(
            ({"name": name, "width": 10**9}, SMALL, 10, r"model.width \(1000000000\)")
            for name in ("cnn", "convnet", "resnet20")
        ),
        ({"name": "gat", "hidden": 10**9}, GraphInput(5), 3, r"hidden \(1000000000\)"),
        ({"name": "gat", "heads": 10**9}, GraphInput(5), 3, r"heads \(1000000000\)"),
        ("resnet20", ImageInput((3, 10**5, 10**5)), 10, "shape 3x100000x100000"),
        ("mlp", ImageInput((3, 1000, 1000)), 10, r"shape \(3x1000x1000\)"),
        ("lenet", SMALL, 10**9, r"classes \(1000000000\)"),
        ("resnet18", SMALL, 10**9, r"classes \(1000000000\)"),
        (lambda classes: nn.Linear(64, classes), SMALL, 10**9, r"classes \(1000000000\)"),
        (
            lambda classes: nn.Sequential(nn.Flatten(), nn.LazyLinear(classes)),
            SMALL,
            10**9,
            r"classes \(1000000000\)",
        ),
    ],
)
def test_a_model_too_large_is_refused(architecture, inputs, classes, named):
    with pytest.raises(InputError, match=named) as refusal:
        Blueprint(architecture=architecture, inputs=inputs, classes=classes).build()
    assert "GiB of memory" in str(refusal.value)


@pytest.mark.parametrize("name", ["mlp", "lenet-dlg", "resnet20"])
def test_the_estimate_does_not_move_the_weights_of_a_seed(name):
    blueprint = Blueprint(architecture=name, inputs=SMALL, classes=10)
    torch.manual_seed(derive_seed(4, "model"))
    expected = blueprint.architecture.build(SMALL, 10).state_dict()
    torch.testing.assert_close(blueprint.build(4).state_dict(), expected, rtol=0, atol=0)


def test_a_factory_runs_once_and_on_real_tensors():
    widths = []

    def factory(classes):
        widths.append(int(torch.ones(3).sum()))
        return nn.Linear(widths[-1], classes)

    Blueprint(architecture=factory, inputs=SMALL, classes=2).build()
    assert widths == [3]


def test_a_gat_too_large_is_refused():
    with pytest.raises(InputError, match=r"hidden \(1000000000\)"):
        GAT(5, 3, hidden=10**9)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden": 10**9}, "hidden"),
        ({"heads": 10**9}, "heads"),
        ({"hidden": 10**4}, "training step .* hidden"),
        ({"n_neighbors": 10**9}, "n_neighbors"),
    ],
)
def test_a_classifier_too_large_is_refused(settings, named):
    features = np.random.default_rng(0).random((5000, 2))
    with pytest.raises(InputError, match=named):
        GATClassifier(**settings).fit(features, np.arange(5000) % 2)
