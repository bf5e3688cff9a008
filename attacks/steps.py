"""The client's local steps: how many there are, and one step that can stand for them all."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from harness.core.errors import InputError
from harness.models.copying import copy_model
from harness.observation import Observation
from harness.training.local import LocalTraining, proximal
from harness.training.optimizers import build_twin
from meta import optim

MAX_STEPS = 100_000
_ALWAYS_REPLAYED, _REPLAYED_EACH_SECOND = 100, 50
"""A step of a small model takes a few milliseconds, and an attack checks its result many times."""


def steps_on(training: LocalTraining, count: int) -> int:
    """Without listing every epoch, of which there may be very many."""
    return training.epochs * len(training.model_copy(update={"epochs": 1}).schedule(count))


def step_count(observation: Observation) -> int:
    """The steps that the client took. In a sum of clients, the most that one of them took."""
    training, count = observation.training, observation.inputs.known_count or 1
    return 1 if training is None else steps_on(training, max(observation.clients or (count,)))


def check_steps(observation: Observation) -> None:
    if (steps := step_count(observation)) > MAX_STEPS:
        raise InputError(
            f"The client took {steps:,} steps, and an attack follows up to {MAX_STEPS:,}. "
            "Lower training.epochs (--epochs), or raise the batch size."
        )


def is_linear(observation: Observation) -> bool:
    """Whether the client's update is a weighted sum of its gradients and its starting weights."""
    training = observation.training
    return training is None or isinstance(
        build_twin(observation.model, training.optimizer), optim.SGD
    )


def sgd_response(training: LocalTraining, steps: int, decay: float) -> tuple[float, float]:
    """`(a, b)` such that a constant gradient `g` gives SGD the update `a * start + b * g`."""
    config = training.optimizer
    moved, velocity, start, gradient = torch.eye(4, dtype=torch.float64)
    weight = start - moved
    followed = proximal(training.proximal_mu, {"w": start})({"w": weight}, {"w": gradient})["w"]
    velocity = config.sgd_momentum * velocity + followed + decay * weight
    step = torch.stack([moved + config.learning_rate * velocity, velocity, start, gradient])
    shrinkage, gain = step.matrix_power(steps)[0, 2:].tolist()
    return shrinkage, gain


def as_one_step(observation: Observation) -> Observation:
    """The same update, as if one long step on all the examples had made it."""
    training, steps = observation.training, step_count(observation)
    if training is None or steps == 1:
        return observation
    rate = training.optimizer.learning_rate * steps
    if is_linear(observation):
        rate = sgd_response(training, steps, 0.0)[1]
    optimizer = training.optimizer.model_copy(update={"learning_rate": rate})
    one = training.model_copy(update={"optimizer": optimizer, "batch_size": None, "epochs": 1})
    return replace(observation, training=one, statistics=None)


def surrogate_point(steps: int) -> float:
    """How far along a straight path its gradients were taken, on average, as a fraction.

    Zhu, Yao and Blaschko, "Surrogate Model Extension", 2023.
    """
    return (steps - 1) / (2 * steps)


@torch.no_grad()
def surrogate_model(observation: Observation, unmoved: Collection[str] = ()) -> nn.Module:
    """The model at the surrogate point, where one gradient stands best for all the steps.

    For one step that is the observation's own, and otherwise a copy.
    """
    along = surrogate_point(step_count(observation))
    if not along:
        return observation.model
    model = copy_model(observation.model)
    for name in observation.update.keys() - unmoved:
        model.get_parameter(name).sub_(along * observation.update[name])
    return model


def replayable(observation: Observation, seconds: float | None) -> Observation:
    """`observation`, as one step if a replay of them all would take much of `seconds`."""
    if seconds and step_count(observation) > max(_ALWAYS_REPLAYED, _REPLAYED_EACH_SECOND * seconds):
        return as_one_step(observation)
    return observation
