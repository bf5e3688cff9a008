"""How far a guess's gradient is from the observed one, weighted to make the fit easy."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from harness.observation import Observation

from ...distortion import rms
from ..client.evidence import Evidence
from ..dense.model import DenseModel, Guess

SOLVED = 1e-8
"""A mismatch below this is rounding error."""

_VECTOR_WEIGHT = 0.1
_UNSEEN = 0.1


class Mismatch:
    """A sum over the parameters, each relative to its own size.

    The first layer's residual is multiplied by the features' pseudo-inverse, which gives one
    column a node. Matrices are whitened, since a few directions that tell little but the class
    counts would drown the weak ones that tell neighbours apart.
    """

    def __init__(self, observation: Observation, evidence: Evidence, features: Tensor) -> None:
        self.features = features
        self.model = model = DenseModel(observation, evidence, features)
        self._scaled = evidence.scaled or observation.loss_fn is not cross_entropy
        self._masks = {n: m for n, m in evidence.received.items() if n not in model.entries}
        self._seen: dict[str, Tensor] = {}
        self._sides: dict[str, tuple[Tensor, Tensor]] = {}
        self._factors: dict[str, float] = {}
        self._targets: dict[str, Tensor] = {}
        whole = math.hypot(*(float(g.norm()) for g in evidence.gradient.values()))
        floor = _floor(model, evidence)
        for name, gradient in evidence.gradient.items():
            noise = math.hypot(evidence.noise[name], evidence.omitted[name])
            if name in model.entries:
                entry = model.entries[name]
                gradient = gradient @ entry.basis.double()
                if name in evidence.received:
                    undo, seen = _unmasking(entry.basis.double(), evidence.received[name])
                    gradient, self._seen[name] = _each(undo, gradient), seen.to(features)
                    noise = math.hypot(evidence.noise[name], _UNSEEN * evidence.omitted[name])
                right = torch.linalg.pinv(entry.coordinates.double())
                left = _whitening(gradient @ right, floor, noise * float(right.norm()), 1)
            elif gradient.ndim == 2:
                spread = noise * math.sqrt(max(gradient.shape))
                left = _whitening(gradient, math.sqrt(floor / 2), spread, 0.5)
                right = _whitening(gradient.T, math.sqrt(floor / 2), spread, 0.5)
            size = math.hypot(float(gradient.norm()), 3 * noise * gradient.numel() ** 0.5)
            # Of several first-layer matrices, a faint one is mostly jumps at kinks.
            rival = name in model.entries and len(model.entries) > 1
            size = math.hypot(size, (0.3 if rival else 1e-4) * whole)
            if gradient.ndim == 2 and gradient.any():
                left = left * gradient.norm() / size / (left @ gradient @ right).norm()
                self._sides[name] = left.to(features), right.to(features)
            else:
                self._factors[name] = math.sqrt(_VECTOR_WEIGHT) / size
            self._targets[name] = self._weighted(name, gradient.to(features))
        self._target = torch.cat([target.flatten() for target in self._targets.values()])

    def __call__(self, guess: Guess) -> Tensor:
        return self.residual(guess).square().sum()

    @torch.no_grad()
    def by_node(self, guess: Guess) -> Tensor:
        """Each node's part in the first layer's residual, which shows where the errors are."""
        errors = guess.adjacency.new_zeros(len(guess.adjacency))
        for name, part in self._parts(guess).items():
            if name in self.model.entries and part.shape[1:] == errors.shape:
                errors += part.square().sum(0)
        return errors

    def residual(self, guess: Guess) -> Tensor:
        gradient = self.model.gradient(guess)
        gradient |= {name: _each(seen, gradient[name]) for name, seen in self._seen.items()}
        made = torch.cat([self._weighted(n, gradient[n]).flatten() for n in self._targets])
        if self._scaled:
            made = made * (self._target.norm() / made.norm().clamp(min=1e-20))
        return made - self._target

    @torch.enable_grad()
    def linearised(self, guess: Callable[[Tensor], Guess], at: Tensor) -> tuple[Tensor, Tensor]:
        """`J^T J` and `J^T r` of `guess(at)`, with each matrix's residual taken as unit noise."""
        at = at.detach().requires_grad_()
        parts = [part.flatten() for part in self._parts(guess(at)).values() if part.ndim == 2]
        rest = torch.cat([part / (rms(part.detach()) + 1e-30) for part in parts])
        probe = torch.zeros_like(rest, requires_grad=True)
        (slope,) = torch.autograd.grad(rest, at, probe, create_graph=True)
        along = partial(torch.autograd.grad, slope, probe, retain_graph=True)
        (jacobian,) = torch.vmap(along, chunk_size=32)(torch.eye(len(at)).to(at))
        jacobian = jacobian.double()
        return jacobian @ jacobian.T, jacobian @ rest.detach().double()

    def newton(self, guess: Callable[[Tensor], Guess], at: Tensor) -> Tensor:
        """`at` after a Gauss-Newton step, of at most 1 an entry."""
        gram, slope = self.linearised(guess, at)
        gram.diagonal().add_(1e-10 * gram.trace())
        return at - torch.linalg.solve_ex(gram, slope)[0].clamp(-1, 1).to(at)

    def _parts(self, guess: Guess) -> dict[str, Tensor]:
        parts = self.residual(guess).split([t.numel() for t in self._targets.values()])
        return {n: p.view_as(t) for (n, t), p in zip(self._targets.items(), parts, strict=True)}

    def _weighted(self, name: str, gradient: Tensor) -> Tensor:
        if name in self._masks:
            gradient = gradient * self._masks[name]
        if name in self._factors:
            return gradient * self._factors[name]
        left, right = self._sides[name]
        return left @ gradient @ right


def _unmasking(basis: Tensor, received: Tensor) -> tuple[Tensor, Tensor]:
    """For each unit, what nearly undoes a sparsifier in `basis`, and what the two do together."""
    used = basis.abs().amax(1) > 1e-6
    masked = torch.stack([basis[sent].T @ basis[sent] for sent in received & used])
    undo = torch.linalg.inv(masked + 0.02 * torch.eye(basis.shape[1]).to(basis))
    return undo, undo @ masked


def _each(matrices: Tensor, rows: Tensor) -> Tensor:
    return (matrices * rows[:, None]).sum(2)


def _floor(model: DenseModel, evidence: Evidence) -> float:
    """The share of the greatest singular value at which whitening stops.

    That is just past the directions that the classes span. Where kinks or dropout make the weak
    directions jump about, it is higher.
    """
    if model.kinked or model.dropouts:
        return 0.3 if model.kinked else 0.1
    for name, entry in model.entries.items():
        if name in evidence.gradient and evidence.gradient[name].any():
            values = torch.linalg.svdvals(evidence.gradient[name] @ entry.basis.double())
            return float((3 * values[: model.classes + 2][-1] / values[0]).clamp(0.003, 0.02))
    return 0.02


def _whitening(matrix: Tensor, floor: float, noise: float, power: float) -> Tensor:
    """Evens out the singular values of `matrix` from the left, down to a floor and the noise."""
    squares, vectors = torch.linalg.eigh(matrix @ matrix.T)
    squares = squares.clamp(min=0) + floor**2 * squares[-1] + (3 * noise) ** 2
    return (vectors * (squares / squares[-1]) ** (-power / 2)) @ vectors.T
