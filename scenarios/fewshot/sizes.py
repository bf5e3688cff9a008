"""Refuse a run whose tasks cannot fit in memory, before any is sampled."""

import math

import torch
from torch import Tensor, nn

from harness.core.memory import check_memory
from harness.core.randomness import borrowed_torch_generator
from meta import functional_forward
from meta.algorithms.chunking import tasks_per_chunk

from .config import MamlConfig
from .tasks import Tasks

EVALUATED_AT_ONCE = 50

# An input, its copies while it is sampled and augmented, and its target.
_BYTES_PER_INPUT_NUMBER = 16
# What a pass saves for its backward pass, and about as much again for each derivative.
_COPIES_PER_PASS = 3
_BYTES_PER_SCORED_TASK = 128
_BYTES_PER_CURVE_POINT = 2048


def check_sizes(config: MamlConfig, tasks: Tasks, model: nn.Module, device: torch.device) -> None:
    """Check one task, then its steps, then a batch, so that the setting to blame is named."""
    for key in ("validation_tasks", "test_tasks"):
        count = getattr(config, key)
        check_memory(count * _BYTES_PER_SCORED_TASK, f"Scoring {count:,} tasks", f"Lower {key}.")
    for key in ("steps", "curve_steps"):
        count = getattr(config, key)
        what = f"An adaptation curve of {count:,} steps"
        check_memory(count * _BYTES_PER_CURVE_POINT, what, f"Lower {key}.")

    scored = max(config.validation_tasks, config.test_tasks)
    footprint = _Footprint(config, tasks, model)
    ways = "ways, " if config.ways else ""
    kept = config.steps if config.algorithm.keeps_steps else 1
    for what, remedy, needed in (
        ("One task", f"{ways}shots or queries", footprint.of(1, config.queries, 1)),
        (
            f"Adapting in {config.steps:,} steps",
            f"steps, {ways}shots or queries",
            footprint.of(1, config.queries, kept),
        ),
        (
            f"A batch of {config.meta_batch:,} tasks",
            f"meta_batch, {ways}shots or queries",
            footprint.of(config.meta_batch, config.queries, kept),
        ),
        (
            "A batch of validation or test tasks",
            f"{ways}shots or test_queries",
            footprint.of(min(scored, EVALUATED_AT_ONCE), config.test_queries, 1),
        ),
    ):
        check_memory(needed, what, f"Lower {remedy}, or use a smaller model.", device)


class _Footprint:
    def __init__(self, config: MamlConfig, tasks: Tasks, model: nn.Module) -> None:
        self._config, self._tasks = config, tasks
        self._weights = sum(weight.numel() for weight in model.parameters())
        self._bytes_per_row = _bytes_per_row(model, tasks)

    def of(self, count: int, queries: int, kept_steps: int) -> int:
        """The bytes of `count` tasks, and of the graph of those that adapt together."""
        config, numbers = self._config, math.prod(self._tasks.input_shape)
        support, query = (self._tasks.rows((config.ways or 1) * n) for n in (config.shots, queries))
        together = tasks_per_chunk(self._weights, support * numbers, query * numbers, config.steps)
        step = 4 * self._weights + support * self._bytes_per_row
        graph = _COPIES_PER_PASS * (kept_steps * step + query * self._bytes_per_row)
        data = (support + query) * numbers * _BYTES_PER_INPUT_NUMBER
        return count * data + min(count, together) * graph


def _bytes_per_row(model: nn.Module, tasks: Tasks) -> int:
    try:
        fewer, more = (_saved_bytes(model, tasks.placeholder(rows)) for rows in (2, 3))
    except Exception:  # A user's tasks may give another kind of input, such as token numbers.
        return 0
    return more - fewer


@torch.enable_grad()
def _saved_bytes(model: nn.Module, inputs: object) -> int:
    """What a forward pass keeps for its backward pass."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.data_ptr()] = tensor.detach()

    with borrowed_torch_generator(0), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        functional_forward(model, {}, inputs)
    return sum(tensor.nbytes for tensor in saved.values())
