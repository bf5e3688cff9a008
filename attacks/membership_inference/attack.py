"""Score candidates, whatever their kind."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.core.devices import full_precision
from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator
from harness.observation import Observation

from ..modality import NotApplicableError
from ..replay import check_replayable
from ..stand_in import undone_over_steps
from . import images, nodes, text, whole_graphs  # noqa: F401
from .defended import batch_stage
from .kind import Answer, kind_of


def membership(observation: Observation, candidates: Any, public: Any) -> Tensor:
    """A score for each candidate, which is higher for one that the client trained on.

    It is the agreement of the candidate's gradient with the update, once both are whitened at every
    dense and convolutional layer. It depends neither on the update's scale nor on the other
    candidates. To choose a threshold, score known non-members with the same labels.

    Args:
        observation: One client's message, or a sum of several.
        candidates: `(inputs, targets)`. Images are pixels in [0, 1], rows are as the model takes
            them, texts are tokens padded with -1, nodes are rows of features, and whole graphs are
            a list of PyG's `Data`.
        public: Other examples of the same kind, in the same form. A few thousand work best.

    Examples:
        >>> from harness import TableInput
        >>> from torch import nn
        >>> _ = torch.manual_seed(0)
        >>> model = nn.Sequential(nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 5))
        >>> rows, labels = torch.randn(600, 50), torch.randint(5, (600,))
        >>> nn.functional.cross_entropy(model(rows[:3]), labels[:3]).backward()
        >>> gradient = {name: weight.grad for name, weight in model.named_parameters()}
        >>> seen = Observation.from_gradient(model, gradient, TableInput(50, count=3))
        >>> scores = membership(seen, (rows[:100], labels[:100]), (rows[100:], labels[100:]))
        >>> sorted(scores.topk(3).indices.tolist())
        [0, 1, 2]
    """
    return answer(observation, candidates, public).scores.float()


def answer(observation: Observation, candidates: Any, public: Any, links: bool = False) -> Answer:
    if not isinstance(observation, Observation):
        raise InputError(f"Expected an Observation, not a {type(observation).__name__}.")
    check_replayable(observation.model)
    for name, tensor in observation.update.items():
        if not tensor.isfinite().all():
            raise InputError(f"The update of {name!r} holds NaN or infinity.")
    with full_precision(next(observation.model.parameters()).device):
        kind = kind_of(observation.inputs)(undone_over_steps(observation))
        asked, known = kind.shown(candidates, "candidates"), kind.shown(public, "public")
        if len(known) < 2:
            raise InputError(f"public must hold at least 2 examples, and holds {len(known)}.")
        with borrowed_torch_generator(0, asked.device), torch.no_grad():
            stage = batch_stage(observation, known)
            found = kind.answer(replace(asked, stage=stage), replace(known, stage=stage), links)
    if not found.used:
        raise NotApplicableError(
            "Membership is read from the weights of dense and convolutional layers, and the "
            "update covers none that the model uses as they are."
        )
    return found
