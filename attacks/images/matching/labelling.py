"""The labels that a search starts from, and the places in the batch that they take."""

from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ...replay import BareReplay
from ..labels import recover_labels
from ..targets import binary_labels


def read_classes(seen: Observation, inputs: ImageInput) -> Tensor | None:
    """One for each place in the batch, or None where the head does not show them."""
    joint = seen
    if seen.clients is not None and seen.training is not None:
        # The mean of clients' steps is about one client's steps on their joint batches.
        size = seen.training.batch_size
        training = seen.training.model_copy(
            update={"batch_size": size and size * len(seen.clients)}
        )
        joint = replace(seen, training=training, clients=None)
    try:
        labels = recover_labels(joint, inputs)
    except InputError:
        return None
    if not has_parts(seen):
        return labels
    # Sorted labels go to the groups in turn: the head shows only those of a step's last.
    places = groups(seen)
    turns = torch.arange(len(places)) - places
    return labels[turns.argsort(stable=True).argsort()]


@torch.no_grad()
def read_binary_labels(seen: Observation, model: nn.Module, pixels: Tensor) -> Tensor | None:
    """A batch's update lies between those of all 0s and all 1s, by the fraction of 1s.

    Args:
        seen: Of a model with one output.
        model: The attacker's copy.
        pixels: A made-up batch of the client's size.
    """
    inputs, count = seen.inputs, len(pixels)
    assert isinstance(inputs, ImageInput)
    ends = binary_labels(seen.loss_fn, model(inputs.normalise(pixels[:2])), 2)
    if ends is None:
        return None
    replay = BareReplay(seen, model=model)
    zeros, ones = (
        replay.unsent(ImageExamples(pixels, end.expand(count, *end.shape), inputs)) for end in ends
    )
    along = sum(((t - zeros[n]) * (ones[n] - zeros[n])).sum() for n, t in seen.update.items())
    fraction = along / sum((ones[name] - zeros[name]).square().sum() for name in seen.update)
    is_one = torch.arange(count).flip(0).to(pixels.device) + 0.5 < count * fraction
    return ends[is_one.long()]


def has_parts(seen: Observation) -> bool:
    """Whether a step splits its batch, as into examples that adapt and examples that judge."""
    return seen.training is not None and seen.training.rule.parts > 1


def groups(seen: Observation) -> Tensor:
    """For each place in the batch, the first place of the same client, step and part."""
    assert isinstance(seen.inputs, ImageInput)
    training = seen.training
    found: list[int] = []
    for count in seen.clients or (seen.inputs.count,):
        cuts = [slice(0, count)] if training is None else training.schedule(count)
        for start, stop in dict.fromkeys((cut.start, cut.stop) for cut in cuts):
            size, parts = stop - start, training.rule.parts if training else 1
            for part in range(parts):
                found += [len(found)] * (size * (part + 1) // parts - size * part // parts)
    return torch.tensor(found)


def order_for(labels: Tensor, errors: Tensor) -> Tensor:
    """For each of the `labels`, the row of `errors` that goes best with that class."""
    return torch.from_numpy(linear_sum_assignment(errors[:, labels].T.cpu())[1])
