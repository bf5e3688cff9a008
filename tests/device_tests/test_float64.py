"""Float64 on any device. Where that has none, these go through the CPU."""

import pytest
import torch

from harness.core.float64 import float64_on_cpu
from harness.privacy.mechanisms import clipped


def exercise(x):
    wide = x.double()
    total = torch.zeros(3, dtype=torch.float64, device=x.device)
    total += wide.sum(0)
    total[:2].add_(x[0, :2])
    total[x[0].argmax()] = x[1, 1]
    narrow = torch.zeros_like(x)
    narrow[wide[:, 0] > 0] = wide[0].to(x)
    narrow[:, 1].mul_(wide[:, 2])
    solved = torch.linalg.solve(wide.T @ wide, x.sum(0, dtype=torch.float64))
    return total, narrow, torch.cat([x, solved.float()[None]]), (1e-12 + x.to(wide)) - wide


def test_values_writes_and_derivatives_are_the_cpus(device):
    x = torch.randn(5, 3)
    found, expected = [], []
    for place, results in ((device, found), (torch.device("cpu"), expected)):
        own = x.to(place).requires_grad_()
        with float64_on_cpu(place):
            outputs = exercise(own)
            grads = torch.autograd.grad(sum(t.square().sum() for t in outputs), own)
        assert outputs[1].device == outputs[2].device == grads[0].device == place
        results += [t.detach().cpu() for t in (*outputs[:3], 1e12 * outputs[3], *grads)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_norm_that_overflows_float32_is_clipped(device):
    (found,) = clipped({"weight": torch.full((4,), 1e30, device=device)}, 1.0).values()
    assert found.device == device
    assert float(found.norm()) == pytest.approx(1)
