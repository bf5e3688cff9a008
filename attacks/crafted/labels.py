"""Read an example's label from its error at the bins, which is one number."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from harness.models.copying import copy_model
from harness.observation import Observation
from harness.tasks.task import Task

from ..images.errors import errors_under, heads_of, joined
from ..images.head import trace
from ..images.targets import is_cross_entropy
from ..layers.domain import Domain
from ..layers.task_targets import targets_for
from ..replay import without_randomness

_GAINS, _FEWEST_TO_FIT = 401, 8
_CLEAR = 0.15
"""An error that knows nothing of the labels is a third as far from the nearest as from the next."""


class LabelReader:
    """Under crafted weights the outputs hardly depend on the input, so each label has one error.

    Args:
        observation: Has the model and the loss.
        domain: Makes the model's inputs.
        layer: The name of the bins' layer.
        errors: Those of the occupied bins, most of which hold one example.
        is_to_scale: False if the errors were all multiplied by an unknown factor.
    """

    def __init__(
        self,
        observation: Observation,
        domain: Domain,
        layer: str,
        errors: Tensor,
        is_to_scale: bool,
    ) -> None:
        self._observation, self._is_to_scale = observation, is_to_scale
        like = next(observation.model.parameters())
        probe = domain.projected(torch.rand(2, *domain.inputs.example_shape)).to(like)
        model = without_randomness(copy_model(observation.model))
        with torch.enable_grad():
            calls, self._outputs = trace(model, domain.model_inputs(probe))
            self._at_bins = next(call.output for call in calls if call.name == layer)
            self._rows = joined(heads_of(self._outputs, len(probe)))
            self._options = self._possible_labels()
            if self._options is not None:
                self._expected = torch.stack([self._error_of(one) for one in self._options])
        self._gain = 1.0 if self._options is None or is_to_scale else self._fitted_gain(errors)

    def misfits(self, errors: Tensor) -> Tensor:
        """By what part each error misses the nearest label's. 0 where targets are real numbers."""
        if self._options is None:
            return torch.zeros_like(errors)
        return self._table(errors, self._gain).amin(1)

    def is_certain(self, errors: Tensor) -> bool:
        """Whether the typical error lies much nearer to one label's than to any other."""
        if self._options is None:
            return self._is_to_scale
        if len(self._options) == 1:
            return True
        nearest, second = self._table(errors, self._gain).topk(2, largest=False).values.T
        # A fitted factor makes any few errors fit.
        is_telling = self._gain == 1 or len(errors) >= _FEWEST_TO_FIT
        is_telling &= _weighs_alike(self._observation)
        return is_telling and bool((nearest / second).median() < _CLEAR)

    def labels(self, errors: Tensor) -> Tensor | None:
        """One for each error, or None if one number cannot tell them."""
        if self._options is None:
            return self._amounts(errors)
        table, granted = self._table(errors, self._gain), self._observation.labels
        if granted is None:
            return self._options[table.argmin(1)]
        which = granted.cpu().unique(dim=0, return_inverse=True)[1]
        # Capped, so that a collision does not take a label from a single example.
        costs = table.clamp(max=0.3).sqrt()[:, which]
        return granted.cpu()[linear_sum_assignment(costs.numpy())[1]]

    def _possible_labels(self) -> Tensor | None:
        loss_fn, granted = self._observation.loss_fn, self._observation.labels
        if granted is not None:
            return granted.cpu().unique(dim=0)
        classes = self._rows.shape[1]
        is_logits = isinstance(self._outputs, Tensor) and self._outputs.dim() == 2
        if isinstance(loss_fn, Task) and loss_fn.has_classes and is_logits:
            return torch.arange(max(classes, 2))
        if is_logits and is_cross_entropy(loss_fn, classes, self._rows):
            return torch.arange(classes)
        return None

    def _error_of(self, label: Tensor) -> Tensor:
        targets = label.to(self._rows.device).expand(len(self._rows), *label.shape)
        return self._sent_back(errors_under(self._observation.loss_fn, self._outputs, targets))

    def _sent_back(self, errors: Tensor) -> Tensor:
        """What the first probe's errors at the outputs become at its most open unit."""
        only_first = torch.zeros_like(self._rows)
        only_first[0] = errors[0]
        (back,) = torch.autograd.grad(self._rows, self._at_bins, only_first, retain_graph=True)
        return back[0].flatten()[self._at_bins[0].argmax()].double().cpu()

    def _table(self, errors: Tensor, gain: float) -> Tensor:
        return (errors[:, None] / (gain * self._expected) - 1).abs().nan_to_num(1, 1).clamp(max=1)

    def _fitted_gain(self, errors: Tensor) -> float:
        def misfit(gain: float) -> float:
            return float(self._table(errors, gain).amin(1).clamp(max=0.05).mean())

        if misfit(1.0) < 0.01:
            return 1.0
        rough = errors.abs().median() / self._expected.abs().median()
        return min((rough * torch.logspace(-1, 1, _GAINS, base=2)).tolist(), key=misfit)

    def _amounts(self, errors: Tensor) -> Tensor | None:
        if self._rows.shape[1] != 1 or not isinstance(self._outputs, Tensor):
            return None
        with torch.enable_grad():
            at_outputs = errors[:, None] / self._sent_back(torch.ones_like(self._rows))
        outputs = self._outputs.detach()[:1].expand(len(errors), *self._outputs.shape[1:])
        found = targets_for(self._observation.loss_fn, outputs, at_outputs.to(outputs), 0.0)
        return None if found is None else found.detach().cpu()


def _weighs_alike(observation: Observation) -> bool:
    """Momentum gives early examples more weight, and a short last batch gives it to its own."""
    training = observation.training
    if training is None:
        return True
    counts = observation.clients or (observation.inputs.known_count or 1,)
    schedules = [training.schedule(count) for count in set(counts)]
    if all(len(schedule) == 1 for schedule in schedules):
        return True
    sizes = {batch.stop - batch.start for schedule in schedules for batch in schedule}
    return len(sizes) == 1 and not training.optimizer.sgd_momentum
