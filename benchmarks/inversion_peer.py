"""breaching's attacks on the same victims: its own presets, with the true labels."""

import contextlib
import io
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import breaching
import torch
from inversion_cases import INPUTS, Victim
from torch import Tensor, nn

from harness.core.randomness import borrowed_torch_generator

PRESETS = ("invertinggradients", "modern")


def prepare(preset: str, victim: Victim, iterations: int, seed: int) -> Callable[[], Tensor]:
    """A call that runs `preset`, unchanged but for its iterations, and returns pixels."""
    seen = victim.observation
    changes = [f"optim.max_iterations={iterations}"]
    if preset == "modern" and seen.training is not None:
        # Its feature prior raises on several steps: they run on a copy that lacks the hook.
        changes.append("regularization.features.scale=0")
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        config = breaching.get_attack_config(preset, changes)
    setup = {"device": torch.device("cpu"), "dtype": torch.float32}
    attacker = breaching.attacks.prepare_attack(seen.model, nn.CrossEntropyLoss(), config, setup)
    update, steps = list(seen.update.values()), None
    if seen.training is not None:
        schedule = seen.training.schedule(len(victim.labels))
        update = [-tensor for tensor in update]  # It takes final weights minus starting weights.
        steps = {
            "lr": seen.training.optimizer.learning_rate,
            "steps": len(schedule),
            "data_per_step": seen.training.batch_size,
            "labels": [victim.labels[index] for index in schedule],
        }
    server = {
        "parameters": list(seen.model.parameters()),
        "buffers": list(seen.model.buffers()),
        "metadata": SimpleNamespace(
            shape=INPUTS.shape, mean=INPUTS.mean, std=INPUTS.std, modality="vision"
        ),
    }
    known = {
        "num_data_points": len(victim.labels),
        "labels": victim.labels,
        "local_hyperparams": steps,
    }
    client = {"gradients": update, "buffers": None, "metadata": known}
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (INPUTS.mean, INPUTS.std))

    def run() -> Tensor:
        with borrowed_torch_generator(seed):
            found, _ = attacker.reconstruct([server], [client], {})
        return (found["data"] * std + mean).clamp(0, 1)

    return run
