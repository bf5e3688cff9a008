"""Many clients' steps as one computation: their weights are stacked, their batches padded."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import meta
from meta import Params
from meta.algorithms.task_loss import laid_out
from meta.internals.pytree import tree_map_only
from meta.ops.dispatch import map_tasks
from meta.ops.layout import free_layout
from meta.params import Batch, LossFunction

from ..core.errors import InputError
from ..modalities.examples import Examples
from ..models.penalties import collected_penalties
from .local import LocalTraining, proximal
from .optimizers import build_twin


@torch.no_grad()
def stacked_updates(
    training: LocalTraining,
    model: nn.Module,
    weights: Params,
    clients: Sequence[Examples],
    loss_fn: LossFunction,
) -> tuple[Params, Tensor]:
    """What `training.run` would do for each client from `weights`, to rounding.

    That holds for the plain rule, an optimizer that steps each entry on its own, a loss that is a
    mean over examples, and a model that neither mixes examples, draws numbers, keeps state
    nor adds a penalty.

    Returns:
        The updates, each with a leading dimension for the clients, and each one's mean loss.
    """
    schedules = [training.schedule(len(examples)) for examples in clients]
    # Longest first, so that the clients who still have a step to take are always the leading ones.
    order = sorted(range(len(clients)), key=lambda client: -len(schedules[client]))
    schedules = [schedules[client] for client in order]
    inputs, targets = _padded([clients[client].batch() for client in order])
    places = torch.tensor(order, device=inputs.device)

    optimizer = build_twin(model, training.optimizer)
    pull = proximal(training.proximal_mu, weights) if training.proximal_mu else None
    current = {name: laid_out(w).expand(len(order), *w.shape) for name, w in weights.items()}
    state = optimizer.init(current)
    updates = {name: w.new_empty(len(order), *w.shape) for name, w in weights.items()}
    losses = torch.zeros(len(order), device=inputs.device)
    active = len(order)
    for step in range(len(schedules[0])):
        batch, mask = _batch([own[step] for own in schedules[:active]], inputs, targets)
        grads, step_losses = _gradients(model, loss_fn, current, batch, mask)
        current, state = optimizer.step(current, pull(current, grads) if pull else grads, state)
        losses[:active] += step_losses
        staying = sum(len(own) > step + 1 for own in schedules[:active])
        if staying < active:
            for name, final in current.items():
                updates[name][places[staying:active]] = weights[name] - final[staying:]
            current, state = tree_map_only(Tensor, partial(_leading, staying), (current, state))
            active = staying
    means = losses / losses.new_tensor([len(own) for own in schedules])
    return updates, means[places.argsort()]


def _leading(count: int, stack: Tensor) -> Tensor:
    return stack[:count] if stack.dim() else stack


def _padded(batches: list[Batch]) -> Batch:
    inputs, targets = zip(*batches, strict=True)
    return pad_sequence(list(inputs), True), pad_sequence(list(targets), True)


def _batch(slices: list[slice], inputs: Tensor, targets: Tensor) -> tuple[Batch, Tensor]:
    """One step's examples for the leading clients, and each one's weight in its client's loss."""
    starts, stops = torch.tensor([(cut.start, cut.stop) for cut in slices]).to(inputs.device).T
    rows = starts[:, None] + torch.arange(int((stops - starts).max()), device=inputs.device)
    mask = (rows < stops[:, None]) / (stops - starts)[:, None]
    # Padding repeats a real example, since a model may give NaN for zeros.
    index = (
        torch.arange(len(slices), device=inputs.device)[:, None],
        rows.minimum(stops[:, None] - 1),
    )
    return (inputs[index], targets[index]), mask


def _gradients(
    model: nn.Module, loss_fn: LossFunction, weights: Params, batch: Batch, mask: Tensor
) -> tuple[Params, Tensor]:
    """Each client has its own weights, so the gradient of the summed losses is each one's own."""
    inputs, targets = batch
    losses = []

    def total(weights: Params) -> Tensor:
        with free_layout(), collected_penalties() as penalties:
            outputs = map_tasks(
                partial(meta.functional_forward, model), len(inputs), (weights, inputs)
            )
        if penalties:
            raise InputError("it adds a penalty to the loss, which padding would distort")
        singly = (tensor.flatten(0, 1).unsqueeze(1) for tensor in (outputs, targets))
        each = map_tasks(loss_fn, mask.numel(), tuple(singly))
        losses.append((each.view_as(mask) * mask).sum(1))
        return losses[0].sum()

    return meta.rules.gradient(total, weights), losses[0].detach()
