"""The input of a local site for every token at every position, without listing the pairs.

Embeddings add a token's vector to a position's, and LayerNorm or RMSNorm is affine but for one
scale. So the input is `scale * (tokens[t] + positions[p]) + shift`. With rotary positions, all
the rows of `positions` are the same.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .structure import Call, Site, Structure

_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Dictionary:
    """`tokens` is [vocabulary, width], with a mean of zero. `positions` is [longest, width]."""

    tokens: Tensor
    positions: Tensor
    shift: Tensor

    @property
    def has_positions(self) -> bool:
        return not torch.allclose(self.positions, self.positions[:1])


def read_dictionary(structure: Structure, site: Site) -> Dictionary | None:
    """None if the site's input has another form."""
    norms = (c for c in structure.calls if c.output.equal(site.probed) and _changes_values(c))
    norm = next(norms, None)
    options = [] if norm is None else [(norm.module, *_affine_part(norm))]
    options.append((site.entry, None, torch.zeros(site.probed.shape[-1]), False))
    for module, gain, shift, centres in options:
        tokens, positions = _summands(structure, module)
        for part in (tokens, positions):
            if centres:
                part -= part.mean(1, keepdim=True)
            if gain is not None:
                part *= gain
        made = tokens[structure.probe] + positions[: structure.probe.shape[1]]
        if torch.cosine_similarity(made, site.probed - shift, dim=-1).min() > 1 - 1e-5:
            return Dictionary(tokens, positions[: structure.longest], shift)
    return None


def _changes_values(call: Call) -> bool:
    return call.input.shape == call.output.shape and not call.input.equal(call.output)


def _affine_part(norm: Call) -> tuple[Tensor | None, Tensor, bool]:
    """A normalisation's gain and shift, and whether it subtracts the mean."""
    ones = torch.ones_like(norm.input[:1, :1])
    signs = ones.clone()
    signs[..., ::2] = -1
    signs = (signs - signs.mean()) / signs.std(correction=0)
    shift = norm.module(0 * ones).flatten()
    # Large inputs, beside which the layer's epsilon is nothing.
    gain = (norm.module(1e3 * signs).flatten() - shift) / signs.flatten()
    centres = (norm.module(ones).flatten() - shift).norm() < 0.1 * gain.norm()
    return gain, shift, bool(centres)


def _summands(structure: Structure, module: nn.Module) -> tuple[Tensor, Tensor]:
    """A vector for each token and each position, whose sum `module` takes if it takes a sum."""
    token, length = structure.probe[0, 0], max(structure.longest, structure.probe.shape[1])
    (along,) = structure.inputs_for([module], token.expand(1, length))[0]
    tokens = torch.empty(structure.vocabulary, along.shape[1])
    for some in torch.arange(structure.vocabulary).split(_TOKENS_AT_ONCE):
        tokens[some] = structure.inputs_for([module], some[:, None])[0][:, 0]
    tokens -= tokens.mean(0)
    return tokens, along - tokens[token]
