"""A later layer's gradient spans the nodes' hidden rows, as the first layer's spans the features.

The span depends on no label, and not on how large the errors at the nodes are.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..client.evidence import Evidence

_UNCOUNTED_NODES = 3
_SPARE_UNITS = 4
_FAINT = 1e-4
"""Of the greatest singular value. Whatever lies past the span must be weaker."""
_SLACK = 4.0
_ROUNDING = 1e-6
_MOST_OUTSIDE = 0.01
_CHECKS = 3
_BEAM = 3


@dataclass(frozen=True, eq=False)
class HiddenSpan:
    """The span of the input of the first linear layer that depends on the edges.

    Attributes:
        layer: That layer's name.
        rank: The span's. Unlike the first layer's rank, it counts duplicates and blank nodes.
        sharp: Rounding has hidden next to none of it, so the true rows lie within.
        beyond: Orthonormal columns outside it. Column `c` reads the first `rank + c + 1` units.
        blur: The span's axes as columns, each times the angle by which noise may have turned it.
    """

    layer: str
    rank: int
    sharp: bool
    beyond: Tensor
    blur: Tensor

    def outside(self, rows: Tensor) -> Tensor:
        """The squared length of each row's part outside the span."""
        return (rows @ self.beyond).square().sum(-1)

    def misses(self, rows: Tensor) -> Tensor:
        """That length for rows of length 1, or infinity where noise cannot account for it."""
        misses = self.outside(rows).sqrt()
        excused = (_SLACK * (rows @ self.blur).norm(dim=-1) + _ROUNDING).clamp(max=_MOST_OUTSIDE)
        return (misses + _ROUNDING).where((misses < excused) & rows.any(-1), torch.inf)

    def unchecked(self, heads: int) -> int:
        """How many heads it takes to tell whether a row can lie in the span."""
        return math.ceil((self.rank + _CHECKS) * heads / len(self.beyond))

    def nearest(self, options: Tensor) -> tuple[Tensor, Tensor]:
        """For each set, a few rows near the span that take one option a head, and which ones.

        `options` is sets by options by heads by units. The search is a beam, head by head.
        """
        count, ways, heads, units = options.shape
        parts = torch.einsum("rohu,huc->rhoc", options, self.beyond.view(heads, units, -1))
        chosen = options.new_zeros(1, 1, 0)
        for head in range(heads):
            places = torch.arange(chosen.shape[1] * ways, device=options.device)[None]
            if head + 1 >= self.unchecked(heads):
                checked = parts[..., : (head + 1) * units - self.rank]
                sums = chosen @ checked[:, :head].flatten(1, 2)
                misses = torch.cdist(sums, -checked[:, head]).flatten(1)
                places = misses.topk(min(_BEAM, misses.shape[1]), largest=False).indices
            earlier = chosen.take_along_dim(places[..., None] // ways, 1)
            chosen = torch.cat([earlier, one_hot(places % ways, ways)], 2)
        chosen = chosen.expand(count, -1, -1).unflatten(2, (heads, ways))
        return torch.einsum("rbho,rohu->rbhu", chosen, options).flatten(2), chosen.argmax(3)


def hidden_span(inputs: dict[str, Tensor], evidence: Evidence, count: int) -> HiddenSpan | None:
    """None if the layer is too narrow for `count` nodes, or the update too noisy.

    Args:
        inputs: Of the linear layers that depend on the edges, in the order of their calls.
        evidence: Holds their gradients.
        count: The nodes found so far.
    """
    first, rows = next(iter(inputs.items()), ("", None))
    names = [f"{name}.weight" for name, other in inputs.items() if other is rows]
    names = [name for name in names if name in evidence.gradient]
    if rows is None or not names or rows.shape[:-1] != (count,):
        return None
    if any(evidence.omitted[name] for name in names):
        return None
    gradient = torch.cat([evidence.gradient[name] for name in names])
    _, values, axes = torch.linalg.svd(gradient)
    noise = max(evidence.noise[name] for name in names) * sum(n**0.5 for n in gradient.shape)
    floor = max(noise, torch.finfo(rows.dtype).eps / 2 * float(values[0]))
    rank = min(int((values > floor).sum()), count + _UNCOUNTED_NODES)
    # The errors at the outputs sum to 0, which takes one from the rank that a last layer allows.
    most = min(len(gradient) - 2, gradient.shape[1] - _SPARE_UNITS)
    if count > most:  # Then only a far lower rank is not the layer's own limit.
        most //= 2
    if not 0 < rank <= most or values[rank] > _FAINT * values[0]:
        return None
    # Nodes far from every label also lower the rank, but they leave a gap above the floor.
    sharp = rank >= count - 2 or float(values[rank - 1]) > 100 * floor
    beyond = torch.linalg.qr(axes[rank:].flip(1)).R.flip(0, 1).T
    blur = axes[:rank].T * values[rank] / values[:rank]
    return HiddenSpan(first, rank, sharp, beyond.to(rows), blur.to(rows))
