"""The set of tokens, where no gap in the span check shows it.

At a local site, each column of the gradient is a mix of the vectors of the tokens and positions
that occur. That is a sparse regression with a shared support, and simultaneous orthogonal matching
pursuit solves it. It needs no spare rank, so it reads LoRA's A with far more tokens than the rank,
and it bears noise. A token is kept if it explains more than luck lets any absent one.
"""

import math

import torch
from torch.nn.functional import normalize

from ..graphs.effort import Stop
from .dictionary import Dictionary
from .members import Members
from .spans import Span

_SHORTLIST = 3000
_SOLVED = 1e-4


def pursue(dictionary: Dictionary, span: Span, stop: Stop) -> Members:
    width = dictionary.tokens.shape[1]
    known = min(width // 12, len(dictionary.positions))
    nuisance = torch.cat([dictionary.positions[:known], dictionary.shift[None]]).double()
    _, values, rows = torch.linalg.svd(nuisance)
    free = rows[int((values > 1e-6 * values[0]).sum()) :].T
    sample = dictionary.tokens[:: math.ceil(len(dictionary.tokens) / 8192)]
    variances, axes = torch.linalg.eigh(free.T @ (sample.T @ sample).double() @ free)
    metric = free @ axes / (variances + 0.01 * variances.mean()).sqrt()
    atoms = normalize(dictionary.tokens @ metric.float(), dim=1)
    signal = metric.T @ (span.vectors * span.values)
    left, values, _ = torch.linalg.svd(signal, full_matrices=False)
    target = left[:, values > 1e-4 * values[0]][:, :128]
    rest, chosen = target, []
    while len(chosen) < width // 2 and rest.norm() > _SOLVED * target.norm() and not stop(0.1):
        left, values, _ = torch.linalg.svd(rest, full_matrices=False)
        scores = (atoms @ left[:, values > 1e-2 * values[0]].float()).norm(dim=1)
        scores[chosen] = 0
        chosen += scores.topk(8).indices.tolist()
        mix = torch.linalg.lstsq(atoms[chosen].double().T, target, driver="gelsd").solution
        rest = target - atoms[chosen].double().T @ mix
    if not chosen:
        return Members(torch.zeros(0).long())
    sizes = mix.norm(dim=1)
    return Members(torch.tensor(chosen)[sizes > max(1e-3 * sizes.max(), rest.norm() / width**0.5)])
