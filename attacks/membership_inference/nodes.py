"""A graph's nodes as candidates, and the edges between them.

The score extends that of `node_membership`: a row's share in the first layer's row space, and its
share on the features in use. Whitened by public nodes, the first still tells members apart when
they far outnumber the layer's units. Neighbours pass errors to each other, so theirs are alike.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from harness.modalities.graphs.inputs import GraphInput

from ..graphs.client.victim import as_data, deterministic_copy, entry_weights
from ..images.gradients import unshifted_update
from .kind import Answer, Kind, kind_of
from .layer_update import LayerUpdate, as_matrix
from .moments import Moments
from .shown import Shown
from .whitening import has_decay

_DAMPING, _DAMPING_OF_LINKS = 1.0, 0.1
_WEIGHT_OF_USE, _WEIGHT_OF_GRADIENTS, _WEIGHT_OF_CANDIDATES = 30.0, 1 / 8, 3.0
_LEAST_SHARE = 1e-9
_FEWEST_SIGNS = 16
_NUMBERS = 2**25


class Nodes(Kind):
    """The inputs are rows of features, or PyG's `Data`, whose edges are not used."""

    def checked(self, inputs: Any, what: str) -> Tensor:
        return super().checked(getattr(inputs, "x", inputs), what)

    def feed(self, rows: Tensor) -> Any:
        return as_data(super().feed(rows), torch.zeros(2, 0).to(self._like.device, torch.long))

    def model(self) -> nn.Module:
        return deterministic_copy(self.observation.model)

    def answer(self, candidates: Shown, public: Shown, with_links: bool) -> Answer:
        isolated = super().answer(candidates, public, with_links)
        if not (names := entry_weights(self.observation)):
            return isolated
        update, start = self._entry_layer(names)
        most = 1 + _NUMBERS // update.shape[2]
        sample = public.shuffled(torch.Generator().manual_seed(0)).order[:most]
        known = public.inputs[sample].to(update)
        layer = LayerUpdate(update, Moments(known[None], _DAMPING), start)
        batches = (rows.to(update) for rows in candidates.inputs.split(most))
        found = [(layer.shares(rows), _share_in_use(rows, update)) for rows in batches]
        shares, in_use = (
            torch.cat(own).clamp(min=_LEAST_SHARE) for own in zip(*found, strict=True)
        )
        # A sparsifier also leaves columns of zeros.
        weight = 0.0 if self.observation.channel.distortion().masked else _WEIGHT_OF_USE
        scores = (shares.log() + weight * in_use.log()).cpu()
        scores, links = scores + _WEIGHT_OF_GRADIENTS * isolated.scores, None
        if with_links:
            # A regression on the likely members too keeps each one's error from the others'.
            rows = candidates.inputs.to(update)
            weights = _WEIGHT_OF_CANDIDATES * len(known) * shares / shares.sum()
            both = torch.cat([rows * weights.sqrt().to(rows)[:, None], known])
            layer = LayerUpdate(update, Moments(both[None], _DAMPING_OF_LINKS), start)
            links = layer.likeness(rows).cpu()
        return Answer(scores, isolated.used.union(names), links)

    def _entry_layer(self, names: list[str]) -> tuple[Tensor, Tensor | None]:
        """Its update and, if that may still hold weight decay, its weights."""
        weights = dict(self.observation.model.named_parameters())
        update, start = (
            as_matrix({"all": torch.cat([tensors[name] for name in names])}, ["all"])
            for tensors in (unshifted_update(self.observation), weights)
        )
        if not has_decay(self.observation):
            return update, None
        # The weights of a feature that no node has only decay, under any optimizer or compressor.
        is_idle = (update * start > 0).all(1)[0]
        if update.shape[1] < _FEWEST_SIGNS or not is_idle.any():
            return update, start
        rest = (update - (update / start)[..., is_idle].median() * start) * (update != 0)
        # A gradient that is small beside the decay changes no sign, but stands above rounding.
        sizes = rest[0].norm(dim=0)
        return rest * ~(is_idle & (sizes <= 4 * sizes[is_idle].median())), None


def _share_in_use(rows: Tensor, update: Tensor) -> Tensor:
    """A feature that no node of the client has leaves a column of zeros."""
    return 1 - normalize(rows)[:, ~update[0].any(0)].square().sum(1)


kind_of.register(GraphInput, lambda _: Nodes)
