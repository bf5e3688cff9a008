"""Try out the defences that run inside a client's steps, and change them to suit a replay."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from harness.channel.defences import TRAINING_STAGES, Defence, Step
from harness.core.randomness import borrowed_global_generators, torch_stream
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.privacy.distortion import Distortion
from harness.training.local import one_gradient
from meta import Params
from meta.internals import pytree
from meta.params import Batch

from ..derived import Derived, altered, without
from ..distortion import described
from ..images.gradients import mean_gradient
from ..steps import is_linear, step_count
from .made_up import made_up_examples
from .noise import additive_noise
from .trials import Layout, has_derivative, is_random

_DRAWS = 8


class InSteps:
    """The defences as a replay should run them.

    Attributes:
        defences: Some of those on the gradient now act on the update, where they can be undone.
        obstacles: Why a defence is not modelled, by what it is called.
        caveats: Sentences on where a replay now differs from the client's steps.
    """

    def __init__(self, seen: Observation) -> None:
        self._seen, self._layout = seen, Layout(seen.update)
        self.obstacles: dict[str, str] = {}
        self.caveats: list[str] = []
        moved: list[Defence] = []
        staying: list[Defence] = []
        may_move = is_linear(seen) and seen.algorithm is None and not seen.extras
        may_move &= seen.training is None or seen.training.optimizer.learning_rate > 0
        for defence in reversed(seen.channel.defences):
            if may_move and (stage := self._on_update(defence)):
                moved.insert(0, stage)
                staying[:0] = without(defence, "defend_gradient")
            else:
                may_move &= not defence.overrides("defend_gradient")
                staying.insert(0, self._replayable(defence))
        self.defences = (*moved, *staying)

    def _on_update(self, defence: Defence) -> Defence | None:
        """The same as a stage on the update, if it reads nothing of a step but the gradient."""
        seen, layout, declared = self._seen, self._layout, defence.distortion()
        if not (defence.overrides("defend_gradient") and (declared.unknown or declared.noise)):
            return None
        nothing: Any = None

        def gradient_of(update: Params) -> Tensor:
            count = sum(seen.clients or (seen.inputs.known_count or 1,))
            return layout.flat({n: mean_gradient(seen, n, count, update) for n in update})

        zero, one = (torch.full_like(layout.flat(seen.update), value) for value in (0, 1))
        decay = gradient_of(layout.named(zero))
        gain = gradient_of(layout.named(one)) - decay

        def apply(update: Params, generator: torch.Generator) -> Params:
            step = Step(nothing, nothing, nothing, nothing, nothing, generator)
            gradient = layout.named(gain * layout.flat(update) + decay)
            return layout.named(
                (layout.flat(defence.defend_gradient(gradient, step)) - decay) / gain
            )

        run, probe = layout.running(apply), layout.probe(layout.flat(seen.update))
        try:
            is_drawn = is_random(run, probe)
        except Exception:  # It reads the step.
            return None
        if step_count(seen) > 1:
            if not is_drawn:
                return None
            noise = additive_noise(run, layout, probe)
            if noise is None or layout.error(noise.signal(probe), probe) > 1e-3:
                self.obstacles[described(defence)] = "what it drew in each step is unknown"
            self.caveats.append(f"The replay runs {described(defence)} once, after all the steps.")
        unknown = Distortion(unknown=True)
        return Derived(source=described(defence), code=apply, declared=unknown, is_tried=False)

    def _replayable(self, defence: Defence) -> Defence:
        """`defence`, differentiated straight through if it has no derivative of its own."""
        if not (defence.overrides(*TRAINING_STAGES) and defence.distortion().unknown):
            return defence
        obstacle, through = None, altered(defence, **_straight_through(defence))
        try:
            first, *others = (self._trial(through, draw) for draw in range(_DRAWS))
            if not all(
                torch.equal(a, b) for one in others for a, b in zip(first, one, strict=True)
            ):
                obstacle = "it draws private random numbers within the client's steps"
            if not self._has_derivative(defence):
                plain = self._trial(None, 0)
                pairs = zip(first[1:], plain[1:], strict=True)
                if all(torch.cosine_similarity(a, b, dim=0) > 0.3 for a, b in pairs):
                    defence = through
                else:
                    obstacle = "it has no derivative, and is far from the identity"
        except Exception as error:  # A plug-in may raise anything at what it was not written for.
            obstacle = f"its code raised {type(error).__name__} on the attacker's made-up batch"
        if obstacle:
            self.obstacles[described(defence)] = obstacle
        return defence

    @cached_property
    def _step(self) -> tuple[Params, Step]:
        examples, model = made_up_examples(self._seen), copy_model(self._seen.model)
        if examples is None:
            raise ValueError("No examples of this kind can be made up.")
        weights = {name: weight.detach() for name, weight in trainable_parameters(model).items()}
        with borrowed_global_generators(0):
            gradient = one_gradient(model, weights, examples, self._seen.loss_fn, ())
        step = Step(model, weights, *examples.batch(), self._seen.loss_fn, torch.Generator())
        return gradient, step

    def _trial(self, defence: Defence | None, draw: int) -> list[Tensor]:
        """The targets, the inputs and the gradient of one step, flat."""
        gradient, step = self._step
        batch = step.inputs, step.targets
        if defence is not None:
            step = replace(step, generator=torch_stream(draw, "stand-in draws"))
            with borrowed_global_generators(draw):
                batch = defence.defend_batch(*batch, step.generator)
                gradient = defence.defend_gradient(gradient, step)
        return [_flat(batch[1]), _flat(batch[0]), _flat(gradient)]

    def _has_derivative(self, defence: Defence) -> bool:
        (gradient, step), layout = self._step, self._layout
        run = layout.running(
            lambda g, draws: defence.defend_gradient(g, replace(step, generator=draws))
        )
        with suppress(Exception), torch.enable_grad(), borrowed_global_generators(0):
            if isinstance(step.inputs, Tensor):
                inputs = step.inputs.clone().requires_grad_()
                out = defence.defend_batch(inputs.clone(), step.targets, step.generator)[0]
                if not torch.autograd.grad(out.square().sum(), inputs)[0].any():
                    return False
            return not defence.overrides("defend_gradient") or has_derivative(
                lambda vector: run(vector, 0), layout, layout.flat(gradient)
            )
        return False


def _straight_through(defence: Defence) -> dict[str, Any]:
    """Its stages on copies without derivatives, with those of the identity on what they keep."""

    def defend_batch(_: Any, inputs: Any, targets: Tensor, generator: torch.Generator) -> Batch:
        batch = defence.defend_batch(_detached(inputs), _detached(targets), generator)
        return _attached(batch[0], inputs), _attached(batch[1], targets)

    def defend_gradient(_: Any, gradient: Params, step: Step) -> Params:
        step = replace(step, weights=_detached(step.weights), inputs=_detached(step.inputs))
        out = _detached(defence.defend_gradient(_detached(gradient), step))
        return {n: t + (t != 0) * (gradient[n] - gradient[n].detach()) for n, t in out.items()}

    stages = {"defend_batch": defend_batch, "defend_gradient": defend_gradient}
    return {name: stage for name, stage in stages.items() if defence.overrides(name)}


def _attached(out: Any, given: Any) -> Any:
    is_live = isinstance(given, Tensor) and given.requires_grad and out.shape == given.shape
    return out + (given - given.detach()) if is_live else out


def _detached(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def _flat(tree: Any) -> Tensor:
    """A graph's batch is no tree of tensors, but has a dictionary of them."""
    leaves = pytree.tree_leaves(tree.to_dict() if hasattr(tree, "to_dict") else tree)
    return torch.cat([t.detach().double().flatten() for t in leaves if isinstance(t, Tensor)])
