import math

import pytest
import torch
from torch import nn

from harness import InputError, SimpleOptimizer
from harness.comfy import NODE_CLASS_MAPPINGS, PtoSimple


class Network(nn.Module):
    """Tied, recurrent and frozen weights, buffers, and a tensor that is only an attribute."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.lstm, self.gain = nn.BatchNorm1d(3), nn.LSTM(3, 3), torch.rand(3)

    def forward(self, x):
        return self.lstm(self.frozen(self.tied(self.norm(self.first(x)))))[0] * self.gain


def test_the_node_declares_what_comfyui_reads():
    assert NODE_CLASS_MAPPINGS["PtoSimple"] is PtoSimple
    required = PtoSimple.INPUT_TYPES()["required"]
    assert {key: value[0] for key, value in required.items()} == {
        "model": "PTMODEL",
        "learning_rate": "FLOAT",
    }
    rate = required["learning_rate"][1]
    assert (rate["default"], rate["min"], rate["max"]) == (0.001, 1e-10, 1)
    assert PtoSimple.RETURN_TYPES == ("PTOPTIMIZER",)
    assert (PtoSimple.FUNCTION, PtoSimple.CATEGORY) == ("f", "Training")


@pytest.mark.parametrize("model_made_in_inference_mode", [False, True])
def test_an_optimizer_made_in_inference_mode_trains(model_made_in_inference_mode):
    reference, inputs = Network(), torch.randn(4, 3)
    torch.manual_seed(0)
    with torch.inference_mode(model_made_in_inference_mode):
        model = Network()
    with torch.inference_mode():
        (optimizer,) = PtoSimple().f(model=model, learning_rate=0.5)
    assert isinstance(optimizer, SimpleOptimizer)
    for net, stepper in [
        (model, optimizer),
        (reference, torch.optim.SGD(reference.parameters(), 0.5)),
    ]:
        for _ in range(3):
            stepper.zero_grad()
            net(inputs).sum().backward()
            stepper.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert model.tied.weight is model.first.weight


@pytest.mark.parametrize("rate", [0, 1.5, math.nan])
def test_a_rate_outside_the_range_is_refused(rate):
    with pytest.raises(InputError, match="learning_rate"):
        PtoSimple().f(nn.Linear(1, 1), rate)
