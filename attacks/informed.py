"""Attack a defence by what it declares, and leave its unrepeatable choices out of a replay.

An attacker who replayed a random defence with draws of its own would fit another message, and would
make the defence look strong. So an attack never looks at the class of a rule, a client algorithm, a
defence or a compressor. It goes by the `Distortion` that the component declares, and a defence of
your own meets the same attack as a built-in one that declares the same.

- `Distortion()` says that the message is exact.
- With `scaled` and no stand-in, the guess is scaled to the message's length.
- With `masked` and no stand-in, only the entries that are not zero are compared. For a mask of each
  gradient, as in Soteria, the mask is read off the message. If another hidden dense layer follows
  the masked one, the batch is first separated there.
- With `keeps_largest` too, as in pruning, the other entries are kept below those that arrived.
- With `rounded` or `projected`, the stand-in is run, and no exact fit is sought.
- With `noise`, the prior's weight has a floor.
- With `sampled`, as in PRECODE, the model is cut at the last dense layer before the noise, and the
  errors there are fitted. The update up to that layer then does not depend on what was drawn.
- With `mixed`, as in mixup, the blends are rebuilt with soft labels. Those give the blend's weight
  and each image's partner, and a linear solve gives the images. Blends come apart less well where a
  class repeats or the weight is near a half. They stay blends over several epochs, and for other
  tasks than classification.
- With no declaration, trials find out what the component does. The exact methods are still tried,
  and `details["approximations"]` names the component.

On tables, matching uses masks in the same way. It searches for blends without taking them apart and
does not cut a model, but the closed form reads rows from a first dense layer whatever follows it.

A replay also runs the client's algorithm, and its defences of the batch and the gradient. It leaves
out code that has no derivative by the pixels, even straight through. While the search optimises
errors in place of labels, it also leaves out code that reads the labels, and afterwards tries the
labels that it found through the whole client. An algorithm's extras count towards a clipped norm,
but are not matched. `details["ignored"]` names all that was left out.
"""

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
