"""Leave out of a replay those defences whose choices an attacker cannot repeat."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from harness.channel.defences import Defence, Step
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.privacy.distortion import Distortion, Stage
from meta import Params

from .distortion import stages
from .steps import step_count

_MASKED = Distortion(masked=True)


class _ObservedMask(Defence):
    masks: dict[str, Tensor]

    def defend_gradient(self, gradient: Params, step: Step) -> Params:
        return gradient | {n: gradient[n] * mask for n, mask in self.masks.items() if n in gradient}

    def distortion(self) -> Distortion:
        return _MASKED


def informed(seen: Observation) -> Observation:
    """As if the client had held its blends themselves, and had used the masks that arrived.

    The attacker's own draws would make other blends, and its guess would lose other entries.
    """
    kept = (d for d in seen.channel.defences if not d.distortion().mixed or d.overrides("apply"))
    defences = tuple(_observed_mask(seen, defence) or defence for defence in kept)
    if list(map(id, defences)) == list(map(id, seen.channel.defences)):
        return seen
    return replace(seen, channel=seen.channel.model_copy(update={"defences": defences}))


def may_be_masked(seen: Observation, name: str) -> bool:
    """Whether a stage may have left out entries of that tensor."""
    return any(_may_mask(seen, stage, name) for stage in stages(seen) if stage.distortion().masked)


def _may_mask(seen: Observation, stage: Stage, name: str) -> bool:
    if isinstance(stage, Defence) and not stage.overrides("defend_batch", "apply"):
        with suppress(Exception):  # A plug-in may raise anything at what it was not written for.
            return bool(_left_out(seen, stage, 0)[name].any())
    return True


def _observed_mask(seen: Observation, defence: Defence) -> Defence | None:
    """Balunović et al., "Bayesian Framework for Gradient Leakage", 2022, drop the whole tensor."""
    if defence.distortion() != _MASKED or defence.overrides("defend_batch", "apply"):
        return None
    with suppress(Exception):  # A plug-in may raise anything at what it was not written for.
        first, second = (_left_out(seen, defence, draw) for draw in (0, 1))
        # Over several steps the message shows only the union, which a repeatable choice beats.
        if step_count(seen) > 1 and all(mask.equal(second[n]) for n, mask in first.items()):
            return None
        masks = {name: seen.update[name] != 0 for name, mask in first.items() if mask.any()}
        # Noise or weight decay fills the gaps.
        if masks and not any(mask.all() for mask in masks.values()):
            return _ObservedMask(masks=masks)
    return None


@torch.no_grad()
def _left_out(seen: Observation, defence: Defence, draw: int) -> Params:
    """Of a made-up gradient, in a made-up step."""
    model, same = copy_model(seen.model), torch.Generator().manual_seed(0)
    weights = {name: weight.detach() for name, weight in trainable_parameters(model).items()}
    gradient = {n: 1 + torch.rand(w.shape, generator=same).to(w) for n, w in weights.items()}
    like = next(model.parameters())
    inputs = torch.randn(2, *seen.inputs.example_shape, generator=same).to(like)
    targets = inputs.new_zeros(2, dtype=torch.long)
    step = Step(model, weights, inputs, targets, seen.loss_fn, torch.Generator().manual_seed(draw))
    return {name: tensor == 0 for name, tensor in defence.defend_gradient(gradient, step).items()}
