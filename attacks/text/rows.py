"""The tokens that trained embeddings show, each in its own row (Melis et al., 2019).

An embedding's row moves only if its token occurs. In a head that scores the vocabulary, tied to
the embedding or not, every row moves: against the features if its token followed more often than
the model expected, and else with them (as in FILM, Gupta et al., 2022).
"""

import math

import torch
from torch import Tensor

from harness.observation import Observation

from ..distortion import distortion_of
from ..steps import step_count
from .members import Members
from .structure import Structure

_SIGMAS = 5.0
_MEDIAN_DEVIATION = 0.6745
"""Of a standard normal variable."""


def head_name(structure: Structure) -> str | None:
    """That of the weight which scores the vocabulary, if the model predicts tokens."""
    weight = getattr(structure.calls[-1].module, "weight", None)
    if not (structure.predicts_tokens and isinstance(weight, Tensor)):
        return None
    return structure.name_of(weight) if len(weight) == structure.vocabulary else None


def embedded_tokens(observation: Observation, structure: Structure) -> Members | None:
    """None unless the update covers an embedding that is no head as well."""
    name = structure.table_name
    if name is None or name not in observation.update or name == head_name(structure):
        return None
    rows, distortion = observation.update[name].float().cpu(), distortion_of(observation)
    sizes = rows.norm(dim=1)
    if observation.training is not None and sizes.all():
        # Weight decay moves every row along itself, up to rounding.
        weights = structure.table.weight
        lengths = weights.norm(dim=1)
        along = torch.einsum("ij,ij->i", rows, weights) / lengths.square().clamp(min=1e-30)
        sizes = rows.addcmul(along[:, None], weights, value=-1).norm(dim=1)
        eps = torch.finfo(observation.update[name].dtype).eps
        sizes *= sizes > eps * math.sqrt(step_count(observation)) * lengths
    moved = sizes.nonzero()[:, 0]
    if not len(moved) or (len(moved) < len(sizes) and not distortion.noise):
        loses_rows = distortion.masked or distortion.rounded or distortion.unknown
        return Members(moved, is_exact=bool(len(moved)) and not loses_rows)
    return Members(_stand_out(sizes, sizes[moved]).nonzero()[:, 0])


def predicted_tokens(observation: Observation, structure: Structure) -> Members | None:
    """Those that were targets more often than expected. None unless the update covers the head."""
    name = head_name(structure)
    if name is None or name not in observation.update:
        return None
    features = structure.calls[-1].input.flatten(0, -2)
    direction = features.mean(0)
    if direction.norm() < 0.7 * features.norm(dim=1).mean():
        return None  # The tokens' features share no direction, so a row's sign says nothing.
    along = observation.update[name].float().cpu() @ direction
    # Most rows are those of absent tokens, and show what noise and weight decay do.
    return Members((_stand_out(-along, -along) & (along < 0)).nonzero()[:, 0])


def _stand_out(values: Tensor, usual: Tensor) -> Tensor:
    """Which values lie far above the bulk of `usual`."""
    typical = usual.median()
    spread = (usual - typical).abs().median() / _MEDIAN_DEVIATION
    return values > typical + _SIGMAS * spread.clamp(min=1e-3 * typical.abs())
