"""The first layer's gradient is (errors at the nodes)^T (features), so it spans the features."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.devices import full_precision
from harness.core.errors import InputError
from harness.observation import Observation

from .client.evidence import Evidence, read_evidence
from .client.victim import class_count, entry_weights, feature_count


@dataclass(frozen=True, eq=False)
class RowSpace:
    """In float64, on the CPU.

    Attributes:
        words: The features that some node uses.
        columns: The gradient's columns for them, scaled so that their noise is about 1.
        basis: Orthonormal rows that span what stands out of that noise.
        strengths: The singular value of each.
        truncated: A sparsifier has left out some entries of `columns`, which hold 0 instead.
        sent_noise: The noise in the other entries.
    """

    words: Tensor
    columns: Tensor
    basis: Tensor
    strengths: Tensor
    truncated: bool
    sent_noise: float

    @property
    def rank(self) -> int:
        return len(self.basis)

    @property
    def saturated(self) -> bool:
        """The rank is all that the gradient's shape allows, so there may be more nodes."""
        return self.rank == min(self.columns.shape)

    @property
    def blur(self) -> float:
        """The angle by which noise may have turned the weakest direction."""
        return math.sqrt(len(self.words)) / float(self.strengths[-1]) if self.rank else 1.0

    def widened(self, rows: Tensor, features: int) -> Tensor:
        """Rows over the words in use, as rows over all the features."""
        return rows.new_zeros(len(rows), features).index_copy(1, self.words, rows)


def read_row_space(observation: Observation, evidence: Evidence) -> RowSpace:
    names = entry_weights(observation)
    if not names:
        raise InputError(
            "The update covers no linear layer that reads the node features with a plain weight, "
            "so they cannot be read from it. "
            'method="graph-matching" needs none if you give it nodes.'
        )
    gradients = {name: evidence.gradient[name].cpu() for name in names}
    used = torch.zeros(feature_count(observation), dtype=torch.bool)
    for name, gradient in gradients.items():
        used |= gradient.norm(dim=0) > evidence.noise[name] * (math.sqrt(len(gradient)) + 4)
    words = used.nonzero()[:, 0]
    blocks, sent_noise = [], 0.0
    for name, gradient in gradients.items():
        block = gradient[:, words]
        if block.any():
            size = float(block.square().mean().sqrt())
            rounding = 3 * torch.finfo(observation.update[name].dtype).eps * size
            omitted = evidence.omitted[name] * math.sqrt(float((block == 0).double().mean()))
            noise = math.hypot(evidence.noise[name], rounding)
            blocks.append(block / math.hypot(noise, omitted))
            sent_noise = max(sent_noise, noise / math.hypot(noise, omitted))
    columns = torch.cat(blocks) if blocks else torch.zeros(0, 0, dtype=torch.float64)
    _, strengths, basis = torch.linalg.svd(columns, full_matrices=False)
    above = strengths > 1.2 * sum(map(math.sqrt, columns.shape))
    truncated = any(evidence.omitted[name] for name in names)
    return RowSpace(words, columns, basis[above], strengths[above], truncated, sent_noise)


def node_membership(observation: Observation, candidates: Tensor) -> Tensor:
    """Score rows of features by how clearly an update shows each to be one of the client's nodes.

    The rows of the first layer's gradient span the nodes' features. The score is the share of a
    candidate that lies in that span, times its share on features that some node uses. A node of the
    graph scores 1 while the nodes are fewer than the first layer has units. Past that, or under
    noise, compare the scores with those of known outsiders, or use `membership`.

    Args:
        observation: A message from a model that classifies nodes.
        candidates: A row of features for each node to ask about.

    Returns:
        A score in [0, 1] for each candidate.
    """
    if not isinstance(observation, Observation):
        raise InputError(f"Expected an Observation, not a {type(observation).__name__}.")
    features = feature_count(observation)
    rows = torch.as_tensor(candidates).detach().to_dense().cpu().double()
    if rows.ndim != 2 or rows.shape[1] != features:
        raise InputError(
            f"candidates must have a row of {features} features each, "
            f"not the shape {tuple(rows.shape)}."
        )
    if not rows.isfinite().all():
        raise InputError("candidates holds NaN or infinity.")
    with full_precision(next(observation.model.parameters()).device):
        class_count(observation)
        space = read_row_space(observation, read_evidence(observation))
    seen = torch.nn.functional.normalize(rows)[:, space.words]
    return ((seen @ space.basis.T).square().sum(1) * seen.square().sum(1)).clamp(0, 1).float()
