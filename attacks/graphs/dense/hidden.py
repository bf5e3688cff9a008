"""A later layer's gradient spans the nodes' hidden rows, as the first layer's spans the features.

The span depends on no label, and not on how large the errors at the nodes are.
"""

import torch
from torch import Tensor

from ..client.evidence import Evidence

_UNCOUNTED_NODES = 3
_SPARE_UNITS = 4
_FAINT = 1e-4
"""Of the greatest singular value. Whatever lies past the span must be weaker."""


class HiddenSpan:
    """The span of the input of the first linear layer that depends on the edges.

    Attributes:
        layer: That layer's name.
        rank: The span's. Unlike the first layer's rank, it counts duplicates and blank nodes.
        sharp: Rounding has hidden next to none of it, so the true rows lie within.
    """

    def __init__(self, layer: str, rank: int, sharp: bool, beyond: Tensor) -> None:
        self.layer, self.rank, self.sharp, self._beyond = layer, rank, sharp, beyond

    def outside(self, rows: Tensor) -> Tensor:
        """The squared length of each row's part outside the span."""
        return (rows @ self._beyond).square().sum(-1)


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
    return HiddenSpan(first, rank, sharp, axes[rank:].T.to(rows))
