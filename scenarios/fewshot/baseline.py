"""The baseline for tasks on nodes: supervised pre-training, then the learner's own adaptation."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.core.randomness import borrowed_torch_generator, derive_seed
from meta import Params

from .experiment import Experiment
from .sources.nodes import NodeEpisodes, NodeTasks

# As in the GAT paper.
_RATE, _DECAY = 0.005, 5e-4


def fine_tuning_baseline(experiment: Experiment) -> dict[str, Any]:
    """Its entry in a run's results, if these tasks have a baseline.

    It meets the same validation and test tasks as the learner, with an untrained head.
    """
    config = experiment.config
    if not isinstance(config.dataset, NodeTasks):
        return {}
    encoders = pretrained_encoders(experiment, config.dataset.pretraining_epochs)
    baseline, chosen = fine_tuned(experiment, encoders)
    test = baseline.evaluate("test", config.test_tasks, config.steps)
    return {"baseline": {"validation": chosen, "test": test}}


def fine_tuned(
    experiment: Experiment, encoders: Iterable[tuple[int, Params]]
) -> tuple[Experiment, dict[str, Any]]:
    """A copy with the encoder that does best on validation tasks, and its scores there."""
    config, baseline = experiment.config, copy.copy(experiment)
    baseline.learner = experiment.new_learner()
    encoder = baseline.learner.model.get_submodule("encoder")
    candidates = []
    for epochs, weights in encoders:
        encoder.load_state_dict(weights)
        scores = baseline.evaluate("validation", config.validation_tasks, config.steps)
        candidates.append(({"epochs": epochs, **scores}, weights))
    chosen, weights = max(candidates, key=lambda pair: pair[0]["accuracy"] or -math.inf)
    encoder.load_state_dict(weights)
    return baseline, chosen


def pretrained_encoders(
    experiment: Experiment, epochs: tuple[int, ...]
) -> Iterator[tuple[int, Params]]:
    """The first layer after each of `epochs`, on all the labels of the training classes."""
    config, tasks, device = experiment.config, experiment.tasks, experiment.device
    assert isinstance(tasks, NodeEpisodes)
    graph, labels = (part.to(device) for part in tasks.training_nodes())
    with borrowed_torch_generator(derive_seed(config.seed, "model")):
        model = config.model.build(tasks.input_shape, int(labels.max()) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), _RATE, weight_decay=_DECAY)
    for epoch in range(max(epochs) + 1):
        if epoch:
            optimizer.zero_grad()
            with borrowed_torch_generator(derive_seed(config.seed, "pretraining", epoch), device):
                tasks.loss(model(graph), labels).backward()
            optimizer.step()
        if epoch in epochs:
            yield epoch, copy.deepcopy(model.get_submodule("encoder").state_dict())
