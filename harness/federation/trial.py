"""Try a model on a few public examples, to learn what training it needs before any client runs."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.randomness import borrowed_torch_generator
from ..core.registry import SettingError
from ..modalities.examples import Examples
from ..models.copying import copy_model
from ..models.state import Roles, find_roles, in_eval_mode
from ..tasks.task import TASKS, Task, is_labelled
from ..training.local import LocalTraining

_MOST_REHEARSED_STEPS = 16
_ROW_KEYS = {
    "round",
    "loss",
    "train_loss",
    "metrics",
    "bytes_up",
    "bytes_down",
    "clip",
    "epsilon",
    "delta",
    "clients",
    "failures",
}


@torch.no_grad()
def check_model(model: nn.Module, task: Task, examples: Examples, outputs: int) -> list[str]:
    """Refuse a model that `task` cannot score, and return the names of the task's metrics."""
    model, (inputs, targets) = copy_model(model), examples.batch()
    with borrowed_torch_generator(0, targets.device):
        try:
            with in_eval_mode(model):
                results = {"eval": model(inputs)}
        except Exception as error:
            raise InputError(f"model: it fails on this dataset's examples: {error}") from error
        with suppress(Exception):  # So small a batch may fail where a client's would not.
            results["train"] = model(inputs)
    name = TASKS.name_of(task)
    for mode, result in results.items():
        try:
            predictions = task.predictions(result)
            if not isinstance(predictions, Tensor):
                raise InputError(
                    f"in {mode} mode it returns a {type(result).__name__}. Wrap it in a module "
                    "that returns one tensor, or use a Task whose loss and predictions take this."
                )
            if predictions.shape[:1] != targets.shape[:1]:
                raise InputError(
                    f"it gives the shape {tuple(predictions.shape)} for {len(targets)} examples."
                )
            task.check_output_size(predictions[0].numel(), outputs)
            if task.loss(result, targets).dim():
                raise InputError(f"the loss of the task {name!r} must be one number, a mean.")
            labelled = is_labelled(targets)
            metrics = list(task.metrics(predictions[labelled].cpu(), targets[labelled].cpu()))
        except InputError as error:
            raise InputError(f"model: {error}") from None
        except Exception as error:
            raise InputError(f"model: the task {name!r} fails on its outputs: {error}") from error
    if taken := _ROW_KEYS.intersection(metrics):
        raise SettingError("task", f"a metric cannot be called {min(taken)!r}.")
    return metrics


def roles_in(model: nn.Module, task: Task, examples: Examples, steps: int) -> Roles:
    """What `steps` of training write to."""
    inputs, targets = examples.batch()

    def rehearse(copy: nn.Module) -> None:
        with borrowed_torch_generator(0, targets.device), torch.enable_grad(), suppress(Exception):
            for _ in range(min(steps, _MOST_REHEARSED_STEPS)):
                task.loss(copy(inputs), targets).backward()

    return find_roles(model, rehearse)


@torch.no_grad()
def fewest_examples(model: nn.Module, examples: Examples) -> int:
    """2 for a model that fails on a batch of one, as BatchNorm on single values does. Else 1."""
    device = next(model.parameters()).device
    try:
        with borrowed_torch_generator(0, device):
            copy_model(model)(examples.subset(slice(1)).batch()[0])
    except (ValueError, RuntimeError):
        return 2
    return 1


def with_whole_batches(training: LocalTraining, fewest: int, count: int) -> LocalTraining:
    """`training`, such that up to `count` examples leave the model no batch under `fewest`."""
    least = fewest * training.rule.parts if fewest > 1 else 1
    if min(training.batch_size or count, count) < least:
        raise SettingError(
            "training.batch_size",
            f"this model cannot train on one example, as BatchNorm cannot, so a step needs at "
            f"least {least}. Raise this and the examples that a client uses, or use GroupNorm.",
        )
    return training.model_copy(update={"min_batch_size": max(least, training.min_batch_size)})
