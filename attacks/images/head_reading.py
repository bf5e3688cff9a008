"""Solve the head's update for each example's features, error, label and step.

The update is `errors^T features`, where an error is the prediction minus the label. With fewer
examples than classes, its rank is the number of examples, so only a small mixing matrix is unknown.
Once that is found, gradient matching can fit each image to its own features, which is much easier
than fitting the whole batch to their sum. `details["head_solved"]` says whether that happened.

- For one image, a row of the weight's update divided by its entry of the bias's is the features.
- For distinct labels and one step, errors and features are solved in turn until they agree.
- For up to 16 images with any labels, and one epoch of plain SGD, the zeros that a ReLU leaves in
  the features separate them, as in the closed form. The head needs a bias for that.

A solution counts only if training the head on those features gives the observed update back. That
check also yields each example's label, even on a trained model, and the step that used it, unless
the learning rate is too small for the steps to differ. A head with no trained bias needs two more
classes than images, because with only one more, several solutions pass the check.

There is no solution under another loss than cross-entropy, dropout, a lossy channel, noise, an
adaptive optimizer, or several steps with momentum. Repeated labels also prevent it where pooling
leaves no zeros in the features, as in a ResNet, or where a confident example leaves only rounding
error. Matching then searches for the errors, and is much weaker on batches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from harness.channel.compressors.numerics import widened
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ..distortion import distortion_of
from ..layers.low_rank import LowRank
from ..layers.separation import splits
from ..steps import is_linear
from .gradients import mean_gradient, unshifted_update
from .head import Head, find_head, trace

_TOLERANCE = 0.05
"""Of each example's features. A wrong unmixing misses by about their whole length."""
_BIAS_TOLERANCE = 0.01
_UNEXPLAINED = 3e-3
_MOST_UNMIXED = 16
_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class HeadReading:
    """A row for each example, in an order that the client could have trained in.

    Attributes:
        weight: The name of the head's weight.
        features: What the head took in.
        errors: The prediction less the label.
        own_errors: Those at the layer of `weight`, where that is not the head.
    """

    weight: str
    features: Tensor
    errors: Tensor
    own_errors: Tensor | None = None

    def unmixer(self) -> Tensor:
        """Turns the weight's gradient into the features, and keeps about its length."""
        errors = (self.errors if self.own_errors is None else self.own_errors).double()
        features = self.features.double()
        gain = (errors.T @ features).norm() / features.norm()
        return (gain * torch.linalg.pinv(errors.T)).to(self.errors)


def read_head(seen: Observation, inputs: ImageInput, labels: Tensor) -> HeadReading | None:
    """The solution, if one is found that gives the observed update back under cross-entropy.

    Args:
        seen: If it grants labels, the rows come in their order.
        inputs: The batch's description.
        labels: An estimate, which only the search on features without zeros needs.
    """
    head = find_head(seen.model, inputs) if is_linear(seen) else None
    if head is None or head.weight not in seen.update or inputs.count >= head.classes:
        return None
    equations = _Equations(seen, inputs, head)
    with borrowed_torch_generator(0, next(seen.model.parameters()).device):
        for features in equations.candidates(labels.cpu().long()):
            if (reading := equations.checked(features)) is not None:
                return reading
    return None


class _Equations:
    """In double precision, with the bias as the weight of a last feature that is always 1."""

    def __init__(self, seen: Observation, inputs: ImageInput, head: Head) -> None:
        self._seen, self._inputs, self._head = seen, inputs, head
        self._has_bias = head.bias in seen.update
        names = [head.weight, head.bias] if head.bias and self._has_bias else [head.weight]
        self._weights = self._joined([seen.model.get_parameter(name) for name in names])
        self._frozen_bias: Tensor | float = 0.0
        if head.bias and not self._has_bias:
            self._frozen_bias = self._joined([seen.model.get_parameter(head.bias)]).T
        update = unshifted_update(seen)
        gradients = [mean_gradient(seen, name, inputs.count, update) for name in names]
        self._gradient = self._joined(gradients) / head.scale
        self._has_free_scale = self._has_bias and distortion_of(seen).scaled
        cuts = seen.training.schedule(inputs.count) if seen.training and not seen.clients else []
        self._sizes = [cut.stop - cut.start for cut in cuts] or [inputs.count]

    def candidates(self, labels: Tensor) -> Iterator[Tensor]:
        count = self._inputs.count
        # Errors that fill their whole space leave several solutions, which only a bias sorts out.
        is_ambiguous = count == self._head.classes - 1 and not self._has_bias
        if is_ambiguous or sum(self._sizes) != count:
            return
        if self._has_bias and count == 1:
            row = self._gradient[self._gradient[:, -1].abs().argmax()]
            yield (row / row[-1])[None]
        if len(self._sizes) == 1 and len(labels.unique()) == count:
            yield self._fixed_point(labels)
        if self._has_bias and 1 < count <= _MOST_UNMIXED and self._has_zeros():
            yield from self._sparse_solutions()

    def checked(self, features: Tensor) -> HeadReading | None:
        """Train the head on `features`, and see whether its errors unmix the update into them."""
        if not features.isfinite().all():
            return None
        if self._has_bias and (features[:, -1] - 1).abs().max() > _BIAS_TOLERANCE:
            return None
        terms = self._gradient @ torch.linalg.pinv(features)
        order, errors, gains = self._in_training_order(features, terms.T)
        features = features[order]
        gradient, made = self._gradient, (gains * errors).T @ features
        if self._has_free_scale:
            gradient = gradient * (made.norm() / gradient.norm())
        unmixed, unexplained = torch.linalg.pinv((gains * errors).T) @ gradient, made - gradient
        is_unmixed = (unmixed - features).norm(dim=1) < _TOLERANCE * features.norm(dim=1)
        if not (is_unmixed.all() and unexplained.norm() < _UNEXPLAINED * gradient.norm()):
            return None
        if (rows := self._as_granted(errors.argmin(1))) is None:
            return None
        like = widened(self._seen.update[self._head.weight])
        features = features[:, :-1] if self._has_bias else features
        return HeadReading(self._head.weight, features[rows].to(like), errors[rows].to(like))

    def _fixed_point(self, labels: Tensor) -> Tensor:
        """Distinct labels nearly fix the errors, which fix the features, and so the predictions."""
        targets = one_hot(labels, self._head.classes).double()
        gradient = self._gradient * len(labels)
        moments = gradient @ self._weights.T  # The logits are far fewer than the features.
        errors = 1 / self._head.classes - targets
        for _ in range(100):
            logits = self._unmixer(errors, gradient) @ moments + self._frozen_bias
            errors = (errors + (self._head.scale * logits).softmax(1) - targets) / 2
        return self._unmixer(errors, gradient) @ gradient

    def _unmixer(self, errors: Tensor, gradient: Tensor) -> Tensor:
        """The bias's feature is 1, which gives away any factor on the whole update."""
        unmixer = torch.linalg.pinv(errors.T)
        return unmixer / (unmixer @ gradient[:, -1]).mean() if self._has_free_scale else unmixer

    def _has_zeros(self) -> bool:
        like = next(self._seen.model.parameters())
        batch = self._inputs.normalise(torch.rand(2, *self._inputs.shape).to(like))
        calls = [call for call in trace(self._seen.model, batch)[0] if call.name == self._head.name]
        return bool((self._head.features(calls[-1].input) == 0).double().mean() > 0.02)

    def _sparse_solutions(self) -> Iterator[Tensor]:
        count = self._inputs.count
        if count >= min(self._gradient.shape) or not self._gradient.any():
            return
        factors = LowRank.of(self._gradient, count)
        if factors.rank == count < len(factors.features.live):
            for split in islice(splits(factors, gates=None, has_zeros=True), _ROUNDS):
                yield split.features

    def _in_training_order(self, features: Tensor, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each step took the examples whose `terms` of the update fit the weights of its time.

        Returns the order, the errors in that order, and their weights in the mean gradient.
        """
        training, steps = self._seen.training, len(self._sizes)
        rate = training.optimizer.learning_rate * self._head.scale if training else 0.0
        targets = one_hot(terms.argmin(1), self._head.classes)
        weights, waiting = self._weights, torch.arange(len(features))
        order, errors, gains = [], [], []
        for size in self._sizes:
            logits = features[waiting] @ weights.T + self._frozen_bias
            now = (self._head.scale * logits).softmax(1) - targets[waiting]
            misfit = (now - steps * size * terms[waiting]).norm(dim=1) / now.norm(dim=1)
            taken, left = misfit.argsort().tensor_split([size])
            order.append(waiting[taken])
            errors.append(now[taken])
            gains.append(now.new_full((size, 1), 1 / (steps * size)))
            weights = weights - rate / size * errors[-1].T @ features[order[-1]]
            waiting = waiting[left]
        return torch.cat(order), torch.cat(errors), torch.cat(gains)

    def _as_granted(self, labels: Tensor) -> Tensor | None:
        """The order within each step that gives the granted labels, or None if there is none."""
        step = torch.arange(len(self._sizes)).repeat_interleave(torch.tensor(self._sizes))
        rows = (step * self._head.classes + labels).argsort(stable=True)
        if self._seen.labels is None:
            return rows
        granted = self._seen.labels.cpu().long()
        rows = rows[(step * self._head.classes + granted).argsort(stable=True).argsort()]
        return rows if (labels[rows] == granted).all() else None

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        rows = [tensor.detach().reshape(self._head.classes, -1) for tensor in tensors]
        return torch.cat(rows, 1).double().cpu()
