"""Put to the accountant what a federation's components declare, and what escapes them."""

import numpy as np

from ..channel.defences import TRAINING_STAGES
from ..privacy.accountant import Accountant
from ..privacy.events import PostProcessing
from .federation import Federation


def accountant_of(federation: Federation) -> Accountant:
    config, training = federation.config, federation.training
    # A stage that only acts on batches or gradients does not stand between a clip and its noise.
    on_update = [defence for defence in config.defences if defence.overrides("apply")]
    counts = np.array([federation.training_count(c) for c in range(config.clients)])
    rates, steps = np.zeros(len(counts)), np.zeros(len(counts), dtype=np.int64)
    for count in np.unique(counts[counts > 0]).tolist():
        schedule = training.schedule(min(count, config.max_examples or count))
        rates[counts == count], steps[counts == count] = schedule[0].stop / count, len(schedule)
    bypass = ""
    if not federation.shared.isdisjoint(federation.roles.statistics):
        bypass = "the model's buffers travel without noise. Keep them local, or freeze them."
    return Accountant(
        (training.rule, *on_update),
        rates,
        steps,
        config.delta,
        bypass=bypass,
        coupling=_coupling(federation),
    )


def _coupling(federation: Federation) -> str:
    """How one example can shape more than its own gradient in each step that samples it."""
    config, algorithm = federation.config, federation.algorithm
    if federation.data.inputs.coupling:
        return federation.data.inputs.coupling
    if federation.roles.statistics:
        return "one example can shape the others' gradients through the model's buffers."
    if config.max_examples is not None:
        return "the accountant does not cover DP-SGD on a draw of max_examples."
    if any(defence.overrides(*TRAINING_STAGES) for defence in config.defences):
        return "a defence sees whole batches, so DP-SGD does not bound what one example changes."
    if not (algorithm.only_trains or isinstance(algorithm.privacy_event(), PostProcessing)):
        return (
            "the client algorithm does not declare that it reads its examples through DP-SGD alone."
        )
    return ""
