"""Labels and open edges under attention dropout, with the later layers' masks averaged out.

A fit picks one of the many masks that explain the update, and with it some wrong labels.
Expectation propagation (Minka, 2001) on the linearised mismatch weighs them all.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...effort import Effort
from ..dense.model import Guess
from .mismatch import Mismatch
from .neighbourhoods import Settled

_LINEARISATIONS = 4
_SWEEPS = 3
_MOST_UNKNOWNS = 2000
_DAMPING = 0.3
_UNEXPLAINED = 0.3
"""The share of the squared residual that counts as noise."""


def likeliest(mismatch: Mismatch, soft: Guess, settled: Settled, effort: Effort) -> Guess:
    """The chance of each label and open edge. `soft` gives the settled layer's other masks."""
    count, options = len(soft.targets), soft.targets.shape[1] + 1  # The last is no label.
    present = (soft.adjacency > 0.1) | torch.eye(count).to(settled.nodes)
    pairs = (present & ~settled.pairs).triu(1).nonzero(as_tuple=True)
    layers = {n: own for n, own in mismatch.model.dropouts.items() if n not in settled.masks}
    places = {n: present.expand_as(soft.masks[n]).nonzero(as_tuple=True) for n in layers}
    sizes = [count * options, *(len(own[0]) for own in (pairs, *places.values()))]
    if sum(sizes) > _MOST_UNKNOWNS or effort.spent():
        return soft

    def guess(values: Tensor) -> Guess:
        targets, edges, *kept = values.to(soft.targets).split(sizes)
        upper = (soft.adjacency * settled.pairs).triu(1).index_put(pairs, edges)
        masks = soft.masks | {
            name: soft.masks[name].index_put(places[name], own / (1 - rate))
            for (name, (_, rate)), own in zip(layers.items(), kept, strict=True)
        }
        return Guess(upper + upper.T, targets.view(count, -1)[:, :-1], masks)

    blank = float((soft.labels() < 0).double().mean().clamp(1e-3, 0.99))
    shares = soft.targets.new_tensor([(1 - blank) / (options - 1)] * (options - 1) + [blank])
    predicted = mismatch.model.outputs(replace(soft, masks={})).detach().softmax(1)
    predicted = pad(predicted * (options - 1), (0, 1), value=1).log()
    means = shares.new_tensor([0.5, *(1 - rate for _, rate in layers.values())])
    repeated = [mean.expand(size) for mean, size in zip(means, sizes[1:], strict=True)]
    prior = torch.cat([shares.repeat(count), *repeated]).double()
    values, precision = prior.clone(), 1 / (prior * (1 - prior)).clamp(min=1e-3)
    values.split(sizes)[1].copy_(soft.adjacency[pairs])
    pull, labels = prior * precision, slice(sizes[0])
    sums = pad(torch.eye(count).repeat_interleave(options, 1), (0, sum(sizes[1:]))).to(prior)
    for _ in range(_LINEARISATIONS):
        gram, slope = mismatch.linearised(guess, values.to(soft.targets))
        gram = gram / _UNEXPLAINED + 100 * sums.T @ sums
        slope = slope / _UNEXPLAINED + 100 * sums.T @ (sums @ values - 1)
        for _ in range(_SWEEPS):
            root, _ = torch.linalg.cholesky_ex(gram + (precision + 1e-6 * gram.diagonal()).diag())
            spread = torch.cholesky_inverse(root)
            mean = values + spread @ (pull - precision * values - slope)
            # What the update and all the other unknowns say of each one, which is 0 or 1.
            sharpness = (1 / spread.diagonal() - precision).clamp(min=1e-6)
            evidence = mean / spread.diagonal() - pull
            odds = evidence - sharpness / 2
            chances = (prior.logit() + odds).sigmoid()
            by_label = (odds[labels].view(count, -1) + shares.log() + predicted).softmax(1)
            chances[labels] = by_label.flatten()
            shares = by_label.mean(0) + pad(torch.full_like(shares[1:], 0.01), (0, 1), value=1e-3)
            wanted = (1 / (chances * (1 - chances)).clamp(min=1e-3) - sharpness).clamp(min=0.8)
            pull = pull.lerp(chances * (wanted + sharpness) - evidence, _DAMPING)
            precision = precision.lerp(wanted, _DAMPING)
        values = mean.clamp(0, 1)
        if effort.spend(len(values) * mismatch.model.cost(soft) / 8):
            break
    return guess(chances) if chances.isfinite().all() else soft
