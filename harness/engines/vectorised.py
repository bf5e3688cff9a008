"""Run a round's clients as one batched computation, where that gives the same result."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..algorithms.algorithm import ClientResult
from ..channel.defences import TRAINING_STAGES
from ..channel.parts import is_finite
from ..core.randomness import borrowed_torch_generator, draws_random_numbers
from ..federation.calls import Answer, Call, CheckedAnswer, Exchange
from ..federation.client import Client
from ..federation.federation import Federation
from ..modalities.examples import Examples
from ..models.state import trainable_parameters
from ..training.local import LocalTraining
from ..training.optimizers import OPTIMIZERS, build_twin
from ..training.rules import Plain
from ..training.stacked import stacked_updates
from .cohort import COHORTS, Cohort

_log = logging.getLogger("metamonkey")

# Stacking saves Python's overhead on each operation, and costs a copy of the weights in each step.
_FEWEST_CLIENTS, _MOST_WEIGHTS, _MOST_ACTIVATIONS = 8, 2**16, 2**18
_NUMBERS_IN_A_STACK = 2**21
"""Weights and activations of the clients that run together, so that they stay in the cache."""


@COHORTS.register("vectorised")
class Vectorised(Cohort):
    """In this process, many clients at once. It warns where they must run one by one instead.

    The clients' steps become one batched computation, in which unequal batches are padded and
    masked. The weights agree with those of `sequential` up to rounding. Clients run one by one in
    any of these cases:

    - The model has dropout, PRECODE's bottleneck, running statistics or half-precision weights,
      adds a penalty to the loss, mixes the examples of a batch, or cannot run under `vmap`. A trial
      of both ways on test examples shows that.
    - The data is a graph.
    - The optimizer is 8-bit or Adafactor, or keeps its state between rounds.
    - The task has a loss of your own, and does not set `separable = True`.
    - The rule is not `plain`, or a defence acts on batches or gradients.
    - The algorithm has its own `client_update`, a personal model or local weights.
    """

    def serve(self, federation: Federation, server: Callable[[Exchange], None]) -> None:
        client = Client(federation)
        if reason := self.reason_against(federation):
            self.report(f"Clients run one by one: {reason}")
            server(partial(self.run, client))
        else:
            weights, activations = _sizes(federation)
            together = max(_NUMBERS_IN_A_STACK // (weights + activations), 2)
            _log.info("Clients run vectorised, up to %d at once.", together)
            server(partial(_run_stacked, client, federation.new_model(), together))

    def reason_against(self, federation: Federation) -> str:
        return _unsuited_setting(federation) or _failed_trial(federation)

    def report(self, fallback: str) -> None:
        _log.info(fallback)
        warnings.warn(fallback, stacklevel=1)


@COHORTS.register("embedded")
class Embedded(Vectorised):
    """In this process: vectorised for many clients with a small model, else one by one.

    It vectorises from 8 clients a round, for up to 65,536 trained weights and 262,144 activations
    in a step, where the engine `vectorised` can. The choice never depends on a timing. `--verbose`,
    or the logger `metamonkey` at the level INFO, says what it chose and why.
    """

    def reason_against(self, federation: Federation) -> str:
        if federation.participation.per_round < _FEWEST_CLIENTS:
            return f"vectorising pays from {_FEWEST_CLIENTS} clients a round."
        if reason := _unsuited_setting(federation):
            return reason
        weights, activations = _sizes(federation)
        if weights > _MOST_WEIGHTS or activations > _MOST_ACTIVATIONS:
            return f"vectorising does not pay at {weights:,} weights, {activations:,} activations."
        return _failed_trial(federation)

    def report(self, fallback: str) -> None:
        _log.info(fallback)


def _run_stacked(
    client: Client, model: nn.Module, together: int, calls: Iterable[Call]
) -> Iterator[Answer]:
    for (kind, _), alike in itertools.groupby(calls, lambda call: (call.kind, call.broadcast)):
        while stack := list(itertools.islice(alike, together)):
            yield from _train(client, model, stack) if kind == "train" else map(client, stack)


def _train(client: Client, model: nn.Module, calls: list[Call]) -> Iterator[Answer]:
    federation, first = client.federation, calls[0]
    try:
        examples = [federation.draw(call.client, call.round) for call in calls]
        weights = {name: w.to(federation.device) for name, w in first.broadcast.weights.items()}
        training, loss_fn = federation.training_in(first.round), federation.task.loss_fn
        updates, losses = stacked_updates(training, model, weights, examples, loss_fn)
    except Exception as error:  # One by one, only the client that is to blame fails.
        _log.info("Round %d runs some clients one by one: %r", first.round, error)
        yield from map(client, calls)
        return
    updates = {name: stack.cpu() for name, stack in updates.items()}
    each = zip(*(stack.unbind() for stack in updates.values()), strict=True)
    # Through a dense channel, every payload has one size and a stack can be checked at once.
    is_checked = federation.channel.is_dense and all(map(is_finite, updates.values()))
    apart = federation.byzantine.union(federation.participation.captured(first.round))
    for call, own, tensors, loss in zip(calls, examples, each, losses.tolist(), strict=True):
        update, metrics = dict(zip(updates, tensors, strict=True)), {"train_loss": loss}
        if is_checked and call.client not in apart:
            size = call.broadcast.dense_size
            yield CheckedAnswer({}, len(own), metrics=metrics, update=update, payload_bytes=size)
        else:
            yield client.send(call, ClientResult(update, metrics=metrics), len(own))


def _unsuited_setting(federation: Federation) -> str:
    config, training, model = federation.config, federation.training, federation.new_model()
    kind, dtypes = OPTIMIZERS[training.optimizer.optimizer], {w.dtype for w in model.parameters()}
    if not isinstance(_trial(federation, 2).batch()[0], Tensor):
        return "their examples are not rows of one tensor."
    if not federation.algorithm.only_trains or federation.algorithm.has_personal_model:
        return "the client algorithm has a round of its own."
    if federation.local or federation.roles.statistics:
        return "they keep weights of their own, or the model has running statistics."
    if type(training.rule) is not Plain:
        return "they follow another rule than the plain gradient."
    if any(defence.overrides(*TRAINING_STAGES) for defence in config.defences):
        return "a defence acts inside their steps."
    if config.keep_optimizer_state:
        return "they keep their optimizer's state."
    if not (kind.exact_twin and build_twin(model, training.optimizer).elementwise):
        return "their optimizer cannot step a stack of weights."
    if not federation.task.separable:
        return "the task does not declare its loss separable."
    return "" if dtypes <= {torch.float32, torch.float64} else "the model is in half precision."


def _failed_trial(federation: Federation) -> str:
    """Two clients of unequal size, both ways: that shows a model that mixes or keeps examples."""
    training = LocalTraining(optimizer={"learning_rate": 0.01}, batch_size=3)
    clients, loss_fn = [_trial(federation, 2), _trial(federation, 7)], federation.task.loss_fn
    start = {name: w.detach() for name, w in trainable_parameters(federation.new_model()).items()}
    models = [federation.new_model() for _ in range(3)]

    def one_by_one() -> None:
        for model, examples in zip(models, clients, strict=False):
            training.run(model, examples, loss_fn=loss_fn)

    try:
        if draws_random_numbers(one_by_one, federation.device):
            return "the model draws random numbers, as dropout does, and each has its own."
        with borrowed_torch_generator(0, federation.device):
            updates, _ = stacked_updates(training, models[2], start, clients, loss_fn)
    except Exception as error:
        return f"the model fails on a stack of them: {str(error).splitlines()[:1]}."
    for at, model in enumerate(models[:2]):
        for name, final in trainable_parameters(model).items():
            expected = start[name] - final.detach()
            if (
                not (updates[name][at] - expected).norm()
                <= 1e-3 * expected.norm() + 1e-6 * final.norm()
            ):
                return "the model gives other results on a stack of them."
    return ""


def _trial(federation: Federation, count: int) -> Examples:
    test = federation.data.test_examples()
    return test.subset(torch.arange(count) % len(test)).to(federation.device)


@torch.no_grad()
def _sizes(federation: Federation) -> tuple[int, int]:
    """The numbers in a client's weights, and in the outputs of its layers in one step."""
    model, outputs = federation.new_model(), []
    for layer in model.modules():
        if next(layer.children(), None) is None:
            layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    inputs = _trial(federation, 2).batch()[0]
    with borrowed_torch_generator(0, federation.device):
        model(inputs)
    each = sum(t.numel() for t in (inputs, *outputs) if isinstance(t, Tensor)) // 2
    batch = federation.training.schedule(federation.most_examples)[0].stop
    return sum(w.numel() for w in trainable_parameters(model).values()), each * batch
