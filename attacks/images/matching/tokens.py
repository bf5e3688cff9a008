"""Match a transformer where its update still says which patch lay where.

All later layers sum over the tokens, and hardly change when patches trade places. The position
embedding's gradient has a row for each place, which makes each place a small problem of its own.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from harness.observation import Observation
from meta import Params

from ..head import find_head
from ..patches import PatchEmbedding, solve_patches
from .metric import Metric
from .problem import Problem

_PATCHES_WEIGHT, _HEAD_WEIGHT = 0.2, 0.1
"""Beside that of all the positions together."""
_POOLED = 0.1
"""The part of the positions' mean variance that is added to each one's own."""
_DAMPING = 1.0


class TokenProblem(Problem):
    """Of a model that starts with `embedding`."""

    why_unmatched = "they do not say where a patch lay"

    def __init__(self, observation: Observation, embedding: PatchEmbedding) -> None:
        self._embedding = embedding
        super().__init__(observation)

    @cached_property
    def solution(self) -> Tensor | None:
        pixels = solve_patches(self.observation, self._embedding)
        return None if pixels is None else pixels.to(self._like)

    @property
    def is_matched_by_position(self) -> bool:
        """After a lossy channel or an adaptive optimizer, the search needs every tensor."""
        declared = self.distortion
        is_lossy = declared.masked or declared.rounded or declared.projected or declared.noise
        return not (is_lossy or declared.unknown or self.is_adaptive or self.normalises_by_batch)

    @property
    def has_independent_tensors(self) -> bool:
        return self.workload(replayed=True) == (1, 1) and not self.runs_plug_ins

    def working_model(self, lean: bool) -> nn.Module:
        model = super().working_model(lean)
        if lean and self.is_matched_by_position:
            for name, weight in model.named_parameters():
                weight.requires_grad &= name in self._matched
        return model

    def metric(self, target: Params, statistics: Params, unmixers: Params) -> Metric:
        if not self.is_matched_by_position:
            return super().metric(target, statistics, unmixers)
        matched = {name: target[name] for name in self._matched if name in target}
        return _TokenMetric(matched, self._embedding, unmixers)

    @cached_property
    def _matched(self) -> list[str]:
        head = find_head(self.observation.model, self.inputs)
        of_head = [name for name in (head.weight, head.bias) if name] if head else []
        return [self._embedding.positions, self._embedding.weight, *of_head]


class _TokenMetric(Metric):
    """A variance for each position, one for the patch embedding, and one for the head.

    A layer norm makes a flat patch's error far larger than a vivid one's, and under one variance
    the flat ones would be all that counts. The errors share a few directions, which are damped.
    """

    def __init__(self, target: Params, embedding: PatchEmbedding, unmixers: Params) -> None:
        self._target, self._embedding, self._unmixers = target, embedding, unmixers
        errors = embedding.errors(target[embedding.positions])
        self._head = [n for n in target if n not in (embedding.positions, embedding.weight)]
        self._whitener = _whitener(errors)
        weights = [_PATCHES_WEIGHT, _HEAD_WEIGHT] if self._head else [_PATCHES_WEIGHT]
        self._positions = len(errors)
        self._entries = errors.new_tensor(
            [errors.shape[1]] * len(errors) + [weight * errors.numel() for weight in weights]
        )
        self._unit = float(errors.square().mean().sqrt()) or 1.0
        self.blocks, self.factors = len(self._entries), []
        self._sides, self._covariances = [], []

    def residuals(self, update: Params, statistics: Params) -> list[Tensor]:
        missed = {name: (update[name] - t) / self._unit for name, t in self._target.items()}
        blocks = [*self._embedding.errors(missed[self._embedding.positions]) @ self._whitener]
        blocks.append(self._whitener @ missed[self._embedding.weight].flatten(1))
        if self._head:
            blocks.append(self._block(self._head[0], missed))
        return blocks

    def weigh(
        self, residuals: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        plain = [residual.detach() for residual in residuals]
        squares = torch.stack([residual.square().sum() for residual in plain])
        own, others = (squares / self._entries + 1e-16).tensor_split([self._positions])
        return squares, torch.cat([own.lerp(own.mean(), _POOLED), others]), plain


def _whitener(errors: Tensor) -> Tensor:
    centred = (errors - errors.mean(0)).double()
    covariance = centred.T @ centred
    values, vectors = torch.linalg.eigh(covariance / covariance.diagonal().mean().clamp(min=1e-300))
    return ((vectors * (values.clamp(min=0) + _DAMPING).rsqrt()) @ vectors.T).to(errors)
