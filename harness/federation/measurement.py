"""How good the global model is: on the test set, and on each client's own held-out examples."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import nn

from meta.internals import BatchNorm

from ..core.errors import RunError
from ..core.randomness import borrowed_torch_generator, derive_seed, torch_stream
from ..models.state import tracking_norms
from ..tasks.evaluation import evaluate
from .calls import Answer
from .federation import Federation


def global_scores(federation: Federation, model: nn.Module, server_round: int) -> dict[str, Any]:
    """The task's metrics and loss on the test set.

    Where clients keep their statistics, the server has none. It then estimates them on the test
    inputs, without labels, and leaves them in `model`.
    """
    seed, device = federation.config.seed, federation.device
    with borrowed_torch_generator(derive_seed(seed, "evaluate", server_round), device):
        if not federation.shared.issuperset(federation.roles.statistics):
            _estimate_statistics(federation, model)
        scores = evaluate(model, federation.task, federation.data.test_examples(), device)
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def personal_scores(answers: dict[int, Answer]) -> dict[str, Any]:
    """Scores on held-out examples before and after adapting, as means over clients."""
    for client, answer in answers.items():
        if answer.error is not None:
            raise RunError(f"Client {client} could not adapt: {answer.error}")
    scores = [answer.metrics for answer in answers.values()]
    return mean_metrics(scores) | {"personal_clients": len(scores)}


def spread_of_scores(
    federation: Federation, answers: dict[str, dict[int, Answer]]
) -> dict[str, Any]:
    """The main metric of each client, None where it has none, and the mean of the worst tenth.

    `answers` are by the prefix that their metrics carry.
    """
    main = next(iter(federation.metrics), "loss")
    is_error = main in ("loss", *federation.task.errors)
    row: dict[str, Any] = {"client_scores": {}}
    for prefix, own in answers.items():
        found = {client: one.metrics.get(prefix + main, math.nan) for client, one in own.items()}
        found = {client: score for client, score in found.items() if math.isfinite(score)}
        row["client_scores"][prefix + main] = list(map(found.get, range(len(federation.shards))))
        worst = sorted(found.values(), reverse=is_error)[: math.ceil(len(found) / 10)]
        row[f"worst_decile_{prefix}{main}"] = fmean(worst) if worst else None
    return row


def mean_metrics(scores: list[dict[str, float]]) -> dict[str, float | None]:
    """Over the clients for which each is defined: one that holds a single class has no AUC."""
    names = dict.fromkeys(name for own in scores for name in own)
    defined = {n: [own[n] for own in scores if not math.isnan(own.get(n, math.nan))] for n in names}
    return {
        name: fmean(values) if values and all(map(math.isfinite, values)) else None
        for name, values in defined.items()
    }


@torch.no_grad()
def _estimate_statistics(federation: Federation, model: nn.Module) -> None:
    for norm in tracking_norms(model).values():
        if isinstance(norm, BatchNorm):
            norm.reset_running_stats()
            norm.momentum = None  # A plain mean over the batches.
    test = federation.data.test_examples()
    # Shuffled, since a batch of one class would give that class's statistics.
    order = torch.randperm(len(test), generator=torch_stream(federation.config.seed, "statistics"))
    for part in order.tensor_split(len(test.evaluation_batches())):
        model(test.subset(part).to(federation.device).batch()[0])
