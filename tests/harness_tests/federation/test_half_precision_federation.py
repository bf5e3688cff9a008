"""A federation of a half-precision model under Adam ends near that of a float32 one."""

import pytest
import torch
from federations import tiny
from torch import nn

import scenarios


def final_loss(out, dtype):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).to(
            dtype
        )

    training = {"optimizer": {"optimizer": "adam", "learning_rate": 0.01}}
    config = tiny(model=model, rounds=3, training=training, keep_optimizer_state=True)
    return scenarios.federate(config, out).rounds()[-1]["loss"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_loss_is_float32s(dtype, tmp_path):
    expected = final_loss(tmp_path / "float32", torch.float32)
    assert expected < 2.2
    assert final_loss(tmp_path / "half", dtype) == pytest.approx(expected, rel=0.02)
