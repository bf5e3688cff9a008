"""The outer loop, as a state that can be saved after any validation and taken up again."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import RunError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.core.storage import (
    START_AGAIN,
    damaged,
    load_tensors,
    save_tensors,
    under_prefix,
    with_prefix,
)
from harness.core.trees import pack, unpack
from meta import Params

from .experiment import Experiment

_VALIDATIONS = 20
_WARM_UP = 0.02


class Training:
    """Meta-trains an experiment's learner.

    Attributes:
        validations: How many there have been, the first before any training.
        rows: Of the best earlier validation and of the last.
        best: The learner's state at the best of them.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._learner = experiment.learner
        self._optimizer = torch.optim.Adam(self._learner.parameters(), foreach=True)
        self.validations = 0
        self.rows: list[dict[str, Any]] = []
        self.best: Params = {}

    def iterate(self) -> Iterator[tuple[int, bool]]:
        """Run what is left. Yields each iteration's number, and whether it added a row."""
        total = self._config.iterations
        every = self._config.evaluate_every or math.ceil(total / _VALIDATIONS)
        if not self.rows:
            self._validate(0, None)
            yield 0, True
        losses = []
        for iteration in range(self.rows[-1]["round"] + 1, total + 1):
            losses.append(self._step(iteration))
            due = iteration % every == 0 or iteration == total
            if due:
                self._validate(iteration, sum(losses) / len(losses))
                losses.clear()
            yield iteration, due

    @property
    def best_row(self) -> dict[str, Any]:
        """The highest validation accuracy, then the lowest loss, then the earliest."""

        def rank(row: dict[str, Any]) -> tuple[float, float]:
            return -(row.get("accuracy") or 0), math.inf if row["loss"] is None else row["loss"]

        return min(self.rows, key=rank)

    def save(self, path: Path, notes: dict[str, Any]) -> None:
        """`notes` are further fields for the header."""
        tensors = with_prefix("learner", self._learner.state_dict())
        tensors |= with_prefix("optimizer", pack(self._optimizer.state_dict()))
        tensors |= with_prefix("best", self.best)
        header = {"rows": self.rows, "validations": self.validations, **notes}
        save_tensors(path, "maml checkpoint", tensors, header)

    def load(self, path: Path) -> dict[str, Any]:
        """Returns the header."""
        tensors, header = load_tensors(path, "maml checkpoint", START_AGAIN)
        if "rows" not in header:
            raise damaged(path, "its header is incomplete", START_AGAIN)
        self._learner.load_state_dict(under_prefix("learner", tensors))
        self._optimizer.load_state_dict(unpack(under_prefix("optimizer", tensors)))
        self.best = under_prefix("best", tensors)
        self.rows = header["rows"]
        self.validations = header.get("validations", len(self.rows))
        return header

    def _step(self, iteration: int) -> float:
        config, experiment = self._config, self._experiment
        self._learner.train()
        self._optimizer.zero_grad()
        dropout_seed = derive_seed(config.seed, "dropout", iteration)
        with borrowed_torch_generator(dropout_seed, experiment.device):
            tasks = experiment.batch("train", config.meta_batch, iteration)
            loss = self._learner.backward(*tasks).item()
        if not math.isfinite(loss):
            raise RunError(
                f"Training diverged: the query loss is {loss} at iteration {iteration}. "
                "Lower inner_lr or outer_lr."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = config.outer_lr * _share_of_peak_rate(iteration, config.iterations)
        self._optimizer.step()
        return loss

    def _validate(self, iteration: int, train_loss: float | None) -> None:
        config = self._config
        scores = self._experiment.evaluate("validation", config.validation_tasks, config.steps)
        self.validations += 1
        self.rows = [self.best_row] if self.rows else []
        self.rows.append({"round": iteration, "train_loss": train_loss, **scores})
        if self.best_row is self.rows[-1]:
            self.best = {name: x.clone() for name, x in self._learner.state_dict().items()}


def _share_of_peak_rate(iteration: int, total: int) -> float:
    warm_up = min(1, iteration / (_WARM_UP * total))
    return warm_up * (1 + math.cos(math.pi * (iteration - 1) / total)) / 2
