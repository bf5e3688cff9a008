"""The set of tokens, where no gap in the span check shows it.

At a local site, each column of the gradient is a mix of the vectors of the tokens and positions
that occur. That is a sparse regression with one support for all columns, and simultaneous
orthogonal matching pursuit (Tropp et al., 2006) solves it. It needs no spare rank, so it reads
LoRA's A with far more tokens than the rank, and it bears noise. A token stays if it explains more
than luck lets the best of the absent ones.
"""

import math
from dataclasses import dataclass

import torch
from scipy.stats import chi2
from torch import Tensor
from torch.nn.functional import normalize

from ..effort import Stop
from .dictionary import Dictionary
from .members import Members
from .spans import Span

_SOLVED = 1e-4
_MOST_ATOMS = 0.7
"""As a share of the dimensions."""
_FEWEST_ATOMS = 36
"""So many are tried even if time has run out, since they cost less than the preparation."""
_FLOPS = 3e10


@dataclass(frozen=True)
class _Plan:
    """How to search.

    Attributes:
        whitens: Makes the tokens' vectors less alike, which helps unless it raises noise.
        shortlist: How many atoms a round chooses among.
        steps: How many it takes, before the residual's directions are weighed anew.
        patience: The search ends this many atoms after the last that paid.
    """

    whitens: bool
    shortlist: int
    steps: int
    patience: int


_MANY_COLUMNS = _Plan(whitens=False, shortlist=3000, steps=10**6, patience=30)
_FEW_COLUMNS = _Plan(whitens=True, shortlist=256, steps=12, patience=200)
_FEW_NOISY_COLUMNS = _Plan(whitens=False, shortlist=256, steps=12, patience=30)


def pursue(dictionary: Dictionary, span: Span, stop: Stop) -> Members:
    if 4 * len(span.values) > len(span.vectors):
        return _pursue(dictionary, span, _MANY_COLUMNS, stop)
    found = _pursue(dictionary, span, _FEW_COLUMNS, stop)
    if found.is_exact or stop(0.0):
        return found
    more = _pursue(dictionary, span, _FEW_NOISY_COLUMNS, stop)
    return more if more.is_exact else Members(torch.cat([found.tokens, more.tokens]).unique())


def _pursue(dictionary: Dictionary, span: Span, plan: _Plan, stop: Stop) -> Members:
    is_thin = plan is not _MANY_COLUMNS
    atoms, metric = _atoms(dictionary, plan.whitens)
    signal = metric.T @ (span.vectors * span.values)
    target = _directions(signal, is_thin)
    search = _Search(atoms, plan)
    rest = target
    while search.take(_directions(rest, True) if is_thin else rest, stop):
        rest = search.unexplained(target)
        if rest.norm() < _SOLVED * target.norm():
            break
    chosen, is_solved = _significant(atoms, search.paying(), target)
    return Members(chosen[chosen < len(dictionary.tokens)], is_exact=is_solved)


def _atoms(dictionary: Dictionary, whitens: bool) -> tuple[Tensor, Tensor]:
    """Unit vectors for the tokens and then the later positions, and the map into their space.

    It leaves out the shift and the first positions, which nearly every message holds.
    """
    tokens, positions = dictionary.tokens, dictionary.positions
    first = max(tokens.shape[1] // 12, 1)
    known = torch.cat([positions[:first], dictionary.shift[None]]).double()
    _, values, rows = torch.linalg.svd(known)
    metric = rows[int((values > 1e-6 * values[0]).sum()) :].T
    if whitens:
        sample = tokens[:: math.ceil(len(tokens) / 8192)]
        variances, axes = torch.linalg.eigh(metric.T @ (sample.T @ sample).double() @ metric)
        metric = metric @ axes / (variances + 0.01 * variances.mean()).sqrt()
    later = positions[first:] if dictionary.has_positions else positions[:0]
    atoms = torch.cat([tokens @ metric.float(), later @ metric.float()])
    return normalize(atoms, out=atoms), metric


def _directions(signal: Tensor, is_thin: bool) -> Tensor:
    """Orthogonal columns: of length 1 where `signal` is above its noise, and fading below."""
    vectors, values, _ = torch.linalg.svd(signal, full_matrices=False)
    floor = (0 if is_thin else values.median()) + (1e-3 if is_thin else 1e-6) * values[0]
    above = values > floor
    return vectors[:, above] * (1 - (floor / values[above]).square()).sqrt()


def _luck(rest: Tensor, atoms: int) -> float:
    """The most that an absent atom explains of `rest`, beside the mean over all directions."""
    gram = rest.T @ rest
    freedom = max(float(gram.trace().square() / gram.square().sum().clamp(min=1e-300)), 1.0)
    return float(chi2.isf(min(0.5 / atoms, 1e-4), freedom)) / freedom


class _Search:
    """Takes the atom that explains most of what the earlier ones left."""

    def __init__(self, atoms: Tensor, plan: _Plan) -> None:
        self._atoms, self._plan = atoms, plan
        self._basis = torch.zeros(int(_MOST_ATOMS * atoms.shape[1]), atoms.shape[1]).double()
        self._chosen: list[int] = []
        self._profits = [0.0]

    def take(self, rest: Tensor, stop: Stop) -> bool:
        """One round. Says whether another may follow."""
        atoms, plan, chosen = self._atoms, self._plan, self._chosen

        def is_late(cost: float) -> bool:
            return stop(cost) and len(chosen) >= _FEWEST_ATOMS

        if not rest.shape[1] or is_late(2 * atoms.numel() * (rest.shape[1] + 16) / _FLOPS):
            return False
        short = (atoms @ rest.float()).norm(dim=1).argsort(descending=True, stable=True)
        short = short[: plan.shortlist]
        listed = self.unexplained(atoms[short].T.double()).T.float()
        products, squares = listed @ rest.float(), listed.square().sum(1)
        energy, luck = float(rest.square().sum()), _luck(rest, len(atoms))
        least = _SOLVED**2 * energy
        for _ in range(plan.steps):
            if len(chosen) == len(self._basis) or len(chosen) >= self._best() + plan.patience:
                return False
            gains = products.norm(dim=1).square() / squares.where(squares > 1e-5, math.inf)
            best = int(gains.argmax())
            if not gains[best] > 0 or is_late(10 * listed.numel() / _FLOPS):
                return False
            unit = normalize(self.unexplained(listed[best].double()), dim=0)
            along, taken = listed @ unit.float(), unit @ rest
            products.addr_(along, taken.float(), alpha=-1)
            squares -= along.square()
            gain = float(taken.square().sum())
            self._basis[len(chosen)], energy = unit, energy - gain
            chosen.append(int(short[best]))
            typical = max(energy, least) / (len(unit) - len(chosen))
            self._profits.append(self._profits[-1] + gain / typical - luck)
            if energy < 1e4 * least:
                break
        return True

    def unexplained(self, columns: Tensor) -> Tensor:
        basis = self._basis[: len(self._chosen)]
        return columns - basis.T @ (basis @ columns)

    def paying(self) -> Tensor:
        """The first atoms, as many as beat luck by most."""
        return torch.tensor(self._chosen[: self._best()], dtype=torch.int64)

    def _best(self) -> int:
        return self._profits.index(max(self._profits))


def _significant(atoms: Tensor, chosen: Tensor, target: Tensor) -> tuple[Tensor, bool]:
    """Those that the others cannot stand in for, and whether they explain all of `target`."""
    while len(chosen):
        own = atoms[chosen].double()
        inverse = torch.linalg.pinv(own @ own.T, hermitian=True)
        mix = inverse @ (own @ target)
        rest = target - own.T @ mix
        energy, least = float(rest.square().sum()), float(_SOLVED * target.norm()) ** 2
        typical = max(energy, least) / (len(target) - len(chosen))
        worth = mix.square().sum(1) / inverse.diagonal() / typical
        weak = int((worth < _luck(rest, len(atoms))).sum())
        if not weak:
            return chosen, energy < least
        # A few at a time, since two atoms that are alike hide each other's worth.
        chosen = chosen[worth.argsort(stable=True)[math.ceil(weak / 3) :]]
    return chosen, False
