"""Find a layer of bins, and what fell into each of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, pad

from harness.core.errors import InputError
from harness.observation import Observation

from ..distortion import distortion_of
from ..images.gradients import mean_gradient, unshifted_update
from ..images.head import parameter_names
from ..steps import is_linear, step_count

_FAINTEST = 0.02
"""Beside the typical example, a weaker difference is taken for drift or rounding."""
_NEIGHBOURS = 4


def find_bins(observation: Observation) -> str | None:
    """The name of the linear layer whose units differ only in their biases and their signs."""
    for name, layer in observation.model.named_modules():
        if not isinstance(layer, nn.Linear) or layer.out_features < 2:
            continue
        if all(key in observation.update for key in parameter_names(observation.model, name)):
            weight = layer.weight
            is_alike = (weight == weight[0]).all(1) | (weight == -weight[0]).all(1)
            if weight[0].any() and is_alike.all() and layer.bias.diff().any():
                return name
    return None


@dataclass(frozen=True, eq=False)
class Contents:
    """A row for each bin that seems to hold something, the strongest first.

    Attributes:
        features: What the layer took. For several examples, it is their mean weighted by error.
        errors: The sum of the examples' errors at the layer's output.
        bins: Their numbers.
    """

    features: Tensor
    errors: Tensor
    bins: Tensor

    def __getitem__(self, index: Tensor) -> "Contents":
        return Contents(self.features[index], self.errors[index], self.bins[index])


class Bins:
    """The intervals between the thresholds of such a layer. Tensors are doubles on the CPU.

    A unit's gradient is the sum of `error * [features, 1]` over the examples beyond its threshold.
    That is above it or below it, by the unit's sign.

    Attributes:
        layer: The layer's name.
        names: Of its weight and bias.
    """

    def __init__(self, observation: Observation, count: int) -> None:
        layer = find_bins(observation)
        if layer is None and observation.crafted:
            raise InputError(
                "The crafted weights did not reach the client intact, as under a lossy downlink."
            )
        if layer is None:
            raise InputError(
                "The attack 'crafted' needs weights that a malicious server chose, and no linear "
                'layer of this model has them. Set capture.server = "crafted", or see '
                "harness.craft."
            )
        self.layer, self._count = layer, count
        self.names = [name for name in parameter_names(observation.model, layer) if name]
        weight, bias = (
            observation.model.get_parameter(name).detach().double().cpu() for name in self.names
        )
        self._projection, self._spread = weight[0], (bias * (weight @ weight[0]).sign()).std()
        update = unshifted_update(observation)
        gradient, sent = (
            torch.column_stack(parts).double().cpu()
            for parts in (
                [count * mean_gradient(observation, name, count, update) for name in self.names],
                [update[name] for name in self.names],
            )
        )
        self._is_masked = distortion_of(observation).masked
        # Over several steps, an adaptive optimizer gives each entry a scale of its own.
        self._is_warped = not is_linear(observation) and step_count(observation) > 1
        self._sums, differences, edges = [], [], []
        for sign in (1, -1):
            units = (weight == sign * weight[0]).all(1).nonzero()[:, 0]
            units = units[bias[units].argsort(descending=True)]
            # No example opens a unit beyond the last.
            self._sums.append(pad(gradient[units], (0, 0, 0, 1)))
            differences.append(-self._sums[-1].diff(dim=0))
            if self._is_masked:
                # A difference needs both of its entries, unless the further unit never opened.
                kept = pad(sent[units], (0, 0, 0, 1)) != 0
                differences[-1] *= kept[:-1] & (kept[1:] | ~kept[1:].any(1, keepdim=True))
            ends = sign * pad(-bias[units], (0, 1), value=math.inf)
            edges.append(torch.stack([ends[:-1], ends[1:]], 1).sort(1).values)
        self._differences, self._edges = torch.cat(differences), torch.cat(edges)

    def __len__(self) -> int:
        return len(self._edges)

    def contents(self) -> Contents:
        """Raises `InputError` if no bin stands out."""
        differences = self._differences
        # Noise on one unit enters two differences with opposite signs. Drift enters all alike.
        likeness = cosine_similarity(differences[:-1], differences[1:], eps=1e-300)
        is_noisy = likeness.median() < 0 and not self._is_masked
        is_occupied = self._occupied(differences)
        if is_noisy:
            sides = is_occupied.split([len(sums) - 1 for sums in self._sums])
            differences = torch.cat(list(map(_between_plateaus, self._sums, sides)))
        elif not self._is_masked:
            differences = differences - self._drift()
            is_occupied = self._occupied(differences)
        bins = (is_occupied & (differences[:, -1] != 0)).nonzero()[:, 0]
        if not len(bins):
            raise InputError(f"No example stands out in the update of the bins in {self.layer!r}.")
        bins = bins[differences[bins].norm(dim=1).argsort(descending=True)]
        errors = differences[bins, -1]
        features = differences[bins, :-1] / errors[:, None]
        if self._is_warped:
            # Little but the signs is left. The projection's length tells a usual feature's size.
            middle = features.abs().median(1, keepdim=True).values.clamp(min=1e-300)
            features = (features / middle).tanh() * self._spread / self._projection.norm()
        return Contents(features, errors, bins)

    def displacements(self, found: Contents) -> Tensor:
        """How far outside its bin each row projects, in deviations of the thresholds."""
        heights = found.features @ self._projection
        return (heights - heights.clamp(*self._edges[found.bins].T)).abs() / self._spread

    def _occupied(self, differences: Tensor) -> Tensor:
        sizes = differences.norm(dim=1)
        empty_share = math.exp(-self._count / len(self))
        # Lengths of pure noise vary by 1 / sqrt(2 * entries).
        noise = sizes.quantile(empty_share / 2) * (1 + 4 / math.sqrt(differences.shape[1]))
        strongest = sizes.sort(descending=True).values
        typical = strongest[round(len(self) * (1 - empty_share)) // 4]
        # An example whose threshold has drifted shows in more than one bin.
        cut = strongest[2 * self._count] if 2 * self._count < len(self) else 0.0
        return sizes > max(noise if empty_share > 0.1 else 0.0, _FAINTEST * typical, cut)

    def _drift(self) -> Tensor:
        """What local steps leave in every bin, in proportion to its width, as seen in a neighbour.

        They make the next layer's columns differ, so examples beyond a bin no longer quite cancel.
        """
        widths = self._edges.diff(dim=1).nan_to_num(posinf=0)
        slopes = (self._differences / widths).nan_to_num(0, 0, 0)
        offsets = torch.tensor([o for n in range(1, _NEIGHBOURS + 1) for o in (n, -n)])
        near = (torch.arange(len(self))[:, None] + offsets).clamp(0, len(self) - 1)
        sizes = slopes.norm(dim=1)
        # The nearest that is about as empty as the emptiest.
        is_empty = sizes[near] <= 1.5 * sizes[near].amin(1, keepdim=True)
        chosen = near.gather(1, is_empty.byte().argmax(1, keepdim=True))[:, 0]
        drift = widths * slopes[chosen]
        # Where examples crowd, no neighbour is empty.
        is_small = drift.norm(dim=1) < 0.3 * self._differences.norm(dim=1)
        is_most = (self._differences - drift).norm(dim=1) < 0.5 * self._differences.norm(dim=1)
        return drift * (is_small | is_most)[:, None]


def _between_plateaus(sums: Tensor, is_occupied: Tensor) -> Tensor:
    """The units between two occupied bins have one gradient, so their noise averages out."""
    plateaus = pad(is_occupied.cumsum(0), (1, 0))
    totals = sums.new_zeros(int(plateaus[-1]) + 1, sums.shape[1])
    means = totals.index_add_(0, plateaus, sums) / plateaus.bincount()[:, None]
    means[-1] = 0
    return -means[plateaus].diff(dim=0)
