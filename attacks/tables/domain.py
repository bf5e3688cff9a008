"""The rows that a table can hold, and their continuous relaxation."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from harness.core.errors import InputError
from harness.core.memory import check_memory
from harness.modalities.tables.examples import TableExamples
from harness.modalities.tables.inputs import TableInput
from harness.observation import Observation

from ..images.head import trace
from ..layers.domain import Domain, domain_of
from ..steps import check_steps

MAX_ROWS = 4096
FEWER_ROWS = "Capture fewer rows with --max-examples"
_ROUNDING = 0.02
_TELLING_COLUMNS = 3
"""In fewer, a sum and a difference of rows is too often one-hot again."""
_FEATURE_COPIES, _ACTIVATION_COPIES, _WEIGHT_COPIES = 50, 30, 6


@domain_of.register(TableInput)
class TableDomain(Domain[TableInput]):
    """Rows as the model takes them: numbers within any bounds, and one-hot categories."""

    def examples(self, values: Tensor, labels: Tensor) -> TableExamples:
        return TableExamples(values, labels, self.inputs)

    def projected(self, values: Tensor) -> Tensor:
        rows = self.bounded(values).clone()
        for span in self.categories:
            rows[:, span] = one_hot(values[:, span].argmax(1), span.stop - span.start).to(rows)
        is_missing = rows[:, self.flags] > 0.5
        rows[:, self.flags] = is_missing.to(rows)
        rows[:, self.flags - 1] = rows[:, self.flags - 1].where(~is_missing, 0)
        return rows

    def is_possible(self, values: Tensor) -> bool:
        return bool((values - self.projected(values)).abs().max() <= _ROUNDING)

    def is_unmixed(self, values: Tensor) -> bool:
        """A mixture of rows that differ in a category is not one-hot there."""
        if len(self.categories) < _TELLING_COLUMNS or len(values) < self.count:
            return False
        chosen = torch.stack([values[:, span].argmax(1) for span in self.categories], 1)
        return len(chosen.unique(dim=0)) == len(values)

    def check_size(self, observation: Observation) -> None:
        if self.count > MAX_ROWS:
            raise InputError(
                f"The message holds {self.count:,} rows, and an attack takes up to {MAX_ROWS:,}. "
                f"{FEWER_ROWS}."
            )
        check_steps(observation)
        self.check_memory(observation, steps=1)

    def check_memory(self, observation: Observation, steps: int) -> None:
        """For a search that holds `steps` of the client's steps on autograd's tape."""
        like, features = next(observation.model.parameters()), self.inputs.num_features
        calls, _ = trace(observation.model, like.new_zeros(2, features))
        passes = observation.training.epochs if observation.training and steps > 1 else 1
        activations = passes * sum(call.output.numel() for call in calls) // 2
        weights = steps * sum(tensor.numel() for tensor in observation.update.values())
        each = _FEATURE_COPIES * features + _ACTIVATION_COPIES * activations
        check_memory(
            like.element_size() * (self.count * each + _WEIGHT_COPIES * weights),
            f"An attack on {self.count:,} rows of {features:,} features",
            FEWER_ROWS + (", or train for fewer --epochs." if steps > 1 else "."),
            like.device,
        )

    def bounded(self, values: Tensor) -> Tensor:
        if self.inputs.bounds is None:
            return values
        return values.clamp(*map(values.new_tensor, self.inputs.bounds))

    def relaxed(self, values: Tensor) -> Tensor:
        """The nearest rows in which a category is a distribution, and a flag a probability."""
        rows = self.bounded(values).clone()
        for span in self.categories:
            rows[:, span] = _on_simplex(values[:, span])
        rows[:, self.flags] = rows[:, self.flags].clamp(0, 1)
        return rows

    @cached_property
    def categories(self) -> list[slice]:
        return [span for column, span in self.inputs.spans() if column.categories]

    @cached_property
    def flags(self) -> Tensor:
        """The features that mark a missing number. Each comes just after its number."""
        spans = [s for c, s in self.inputs.spans() if c.flags_missing and not c.categories]
        return torch.tensor([span.stop - 1 for span in spans], dtype=torch.long)

    @cached_property
    def is_number(self) -> Tensor:
        mask = torch.ones(self.inputs.num_features, dtype=torch.bool)
        mask[self.flags] = False
        for span in self.categories:
            mask[span] = False
        return mask


def _on_simplex(values: Tensor) -> Tensor:
    """The Euclidean projection of each row (Duchi et al., 2008)."""
    sums = values.sort(1, descending=True).values.cumsum(1)
    shifts = (sums - 1) / torch.arange(1, values.shape[1] + 1, device=values.device)
    return (values - shifts.amax(1, keepdim=True)).clamp(min=0)
