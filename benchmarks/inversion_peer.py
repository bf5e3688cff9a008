"""breaching's attacks on the same victims: its own presets, with the true labels."""

import contextlib
import io
import math
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import breaching
import torch
from inversion_cases import Victim
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attacks.steps import is_linear
from harness import Observation
from harness.core.randomness import borrowed_torch_generator

_TIMED_ITERATIONS = 4


def iterations_in(seconds: float, preset: str, victim: Victim) -> int:
    """How many fill that CPU time, at the pace of the faster of two trials."""

    def timed(iterations: int) -> float:
        run, start = prepare(preset, victim, iterations, 0), time.process_time()
        run()
        return time.process_time() - start

    setup = min(timed(1), timed(1))
    each = (min(timed(1 + _TIMED_ITERATIONS) for _ in range(2)) - setup) / _TIMED_ITERATIONS
    return math.ceil(seconds / each)


def prepare(preset: str, victim: Victim, iterations: int, seed: int) -> Callable[[], Tensor]:
    """A call that runs `preset` for that many iterations, and returns pixels."""
    seen = victim.observation
    update, steps = _update(seen, victim.labels)
    changes = [f"optim.max_iterations={iterations}"]
    if preset != "invertinggradients":
        changes.append(f"optim.warmup={min(50, iterations // 5)}")
    if preset == "modern" and (steps or not is_linear(seen) or not seen.channel.distortion().exact):
        # Its feature prior raises on several steps, and reads nonsense from a distorted head.
        changes.append("regularization.features.scale=0")
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        config = breaching.get_attack_config(preset, changes)
    setup = {"device": torch.device("cpu"), "dtype": torch.float32}
    attacker = breaching.attacks.prepare_attack(seen.model, nn.CrossEntropyLoss(), config, setup)
    mean, std = (torch.tensor(t).expand(3) for t in (seen.inputs.mean, seen.inputs.std))
    server = {
        "parameters": list(seen.model.parameters()),
        # Without buffers, it runs the model in train mode.
        "buffers": None if seen.statistics else list(seen.model.buffers()),
        "metadata": SimpleNamespace(shape=seen.inputs.shape, mean=mean, std=std, modality="vision"),
    }
    known = {
        "num_data_points": len(victim.labels),
        "labels": victim.labels,
        "local_hyperparams": steps,
    }
    buffers = _batch_statistics(seen) if preset == "seethroughgradients" else None
    client = {"gradients": update, "buffers": buffers, "metadata": known}

    def run() -> Tensor:
        # Flash attention has no second derivative.
        with borrowed_torch_generator(seed), sdpa_kernel(SDPBackend.MATH):
            found, _ = attacker.reconstruct([server], [client], {})
        return (found["data"] * std.view(3, 1, 1) + mean.view(3, 1, 1)).clamp(0, 1)

    return run


def _update(seen: Observation, labels: Tensor) -> tuple[list[Tensor], dict[str, Any] | None]:
    """One step is given as a gradient, and several with the settings that replay them."""
    update, training = list(seen.update.values()), seen.training
    if training is None:
        return update, None
    schedule, rate = training.schedule(len(labels)), training.optimizer.learning_rate
    if len(schedule) == 1:
        return [tensor / rate for tensor in update], None
    steps = {
        "lr": rate,
        "steps": len(schedule),
        "data_per_step": training.batch_size,
        "labels": [labels[index] for index in schedule],
    }
    return [-tensor for tensor in update], steps  # It takes final weights minus starting weights.


def _batch_statistics(seen: Observation) -> list[Tensor]:
    """It takes the batch's own, which one step at a momentum of 0.1 gives away."""
    return [
        (seen.statistics[name] - 0.9 * before) / 0.1 if before.is_floating_point() else before
        for name, before in seen.model.named_buffers()
    ]
