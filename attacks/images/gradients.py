"""Take the optimizer back out of an update, where it is linear in the gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from harness.observation import Observation
from harness.training.optimizers import build_twin
from meta import Params, optim

from ..steps import is_linear, sgd_response, step_count, steps_on


def unshifted_update(observation: Observation) -> Params:
    """The update without what the client's algorithm added to its gradients, as SCAFFOLD does."""
    update, algorithm, training = observation.update, observation.algorithm, observation.training
    if algorithm is None or training is None or not is_linear(observation):
        return update
    shift = algorithm.gradient_shift(observation.broadcast_extras, observation.algorithm_state)
    unshifted = dict(update)
    for name, term in shift.items():
        gain = sgd_response(training, step_count(observation), _decay(observation, name))[1]
        # An entry that a compressor left out holds no shift.
        unshifted[name] = update[name] - gain * term * (update[name] != 0)
    return unshifted


def mean_gradient(observation: Observation, name: str, count: int, update: Params) -> Tensor:
    """A weighted mean of the steps' gradients for one parameter, in double precision.

    Rate, momentum, weight decay and FedProx's pull are undone exactly. An adaptive optimizer
    cannot be undone, and leaves its mean step, which has about the gradient's signs.
    """
    change, training = update[name].double(), observation.training
    if training is None or not training.optimizer.learning_rate:
        return change
    steps = step_count(observation)
    if not is_linear(observation):
        return change / (training.optimizer.learning_rate * steps)
    decay = _decay(observation, name)
    shrinkage, gain = 0.0, 0.0
    for own in observation.clients or (count,):
        response = sgd_response(training, steps_on(training, own), decay)
        shrinkage, gain = shrinkage + own / count * response[0], gain + own / count * response[1]
    start = observation.model.get_parameter(name).detach().double()
    return (change - shrinkage * start) / gain


def rounding_error(observation: Observation, name: str, count: int) -> float:
    """About the most that floating point alone moves an entry of `mean_gradient`."""
    update, training = observation.update[name], observation.training
    size = float(update.abs().max())
    if training is not None and training.optimizer.learning_rate:
        size += float(observation.model.get_parameter(name).detach().abs().max())
        size /= training.optimizer.learning_rate * step_count(observation) ** 0.5
    return torch.finfo(update.dtype).eps * size


def _decay(observation: Observation, name: str) -> float:
    assert observation.training is not None
    twin = build_twin(observation.model, observation.training.optimizer)
    assert isinstance(twin, optim.SGD)
    decay = twin.weight_decay
    return float(decay[name] if isinstance(decay, Mapping) else decay)
