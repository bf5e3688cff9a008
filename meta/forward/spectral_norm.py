"""Spectral normalisation that is differentiated through its power iteration.

In training mode torch iterates on the weight under `no_grad`, so autograd misses part of the
derivative until the iteration has converged. These give torch's values and the whole derivative.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.spectral_norm import SpectralNorm

from ..internals.autograd import recording_checkpoint
from ..internals.modules import SPECTRAL_VECTORS, buffers_of


class SpectralNormParametrization(nn.Module):
    """Stands in for `torch.nn.utils.parametrizations.spectral_norm`, on a copy of its state."""

    dim: int
    eps: float
    n_power_iterations: int

    def forward(self, weight: Tensor) -> Tensor:
        if weight.dim() == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = weight.movedim(self.dim, 0).flatten(1)
        left, right = SPECTRAL_VECTORS
        u, v = getattr(self, left), getattr(self, right)
        if self.training:
            # A later use in this call continues the iteration, and so its derivative.
            v = self.__dict__.get("_live_v", v)
            u, v = _iterate(matrix, v, self.n_power_iterations, self.eps)
            self.__dict__["_live_v"] = v
            buffers_of(self).update({left: u.detach(), right: v.detach()})
        return weight / torch.vdot(u, matrix @ v)


class SpectralNormHook(SpectralNorm):
    """Stands in for the hook of `torch.nn.utils.spectral_norm`."""

    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        if not do_power_iteration:
            return super().compute_weight(module, do_power_iteration)
        weight = getattr(module, f"{self.name}_orig")
        matrix = self.reshape_weight_to_matrix(weight)
        u = self.__dict__.get("_live_u", getattr(module, f"{self.name}_u"))
        v, u = _iterate(matrix.t(), u, self.n_power_iterations, self.eps)
        self.__dict__["_live_u"] = u
        buffers_of(module).update({f"{self.name}_u": u.detach(), f"{self.name}_v": v.detach()})
        return weight / torch.dot(u, matrix @ v)


def _iterate(matrix: Tensor, right: Tensor, steps: int, eps: float) -> tuple[Tensor, Tensor]:
    if recording_checkpoint() is not None:
        raise RuntimeError(
            "Spectral norm in training mode advances on each run, so a checkpoint would recompute "
            "other weights. Move the layer out of the checkpoint, or put it in eval mode."
        )
    for _ in range(steps):
        left = F.normalize(matrix @ right, dim=0, eps=eps)
        right = F.normalize(matrix.mH @ left, dim=0, eps=eps)
    return left, right
