"""The baseline: change a random graph until its gradient matches the observed one."""

import math
import warnings

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from harness.core.errors import InputError
from harness.core.randomness import torch_stream
from harness.observation import Observation
from meta import Params

from ..attack import ATTACKS, Attack, Budget, Reconstruction
from ..effort import Effort
from ..ignored import left_for_time, undeclared_stages, unused_attachments
from ..steps import replayable
from .client.evidence import Evidence, read_evidence
from .client.verification import Verifier
from .client.victim import class_count, feature_count, granted_labels
from .dense.model import DenseModel, Guess
from .edges.relaxed import random_guess, symmetric, within_simplex
from .row_space import read_row_space
from .size import check_size


@ATTACKS.register("graph-matching")
class GraphMatching(Attack):
    """Gradient matching for a graph, as a baseline for `graph-recovery`.

    Adam changes features, edges between 0 and 1, and soft labels together, to lower the cosine
    distance between their gradient and the observed one. A cosine ignores the update's length, so
    an audit tries this attack where the default one fails.

    Args:
        nodes: How many nodes to fit. By default there are as many as the granted labels, or else as
            the rank of the first layer's update.
        step_size: Adam's first step for edges and labels. Features take 0.3 of it.
        bounded: Keep the features in [0, 1].
        work: What it does without a time budget, in nominal seconds of one core. Those are counted
            from the sizes of tensors, so a run repeats exactly.
    """

    nodes: PositiveInt | None = None
    step_size: PositiveFloat = 0.1
    bounded: bool = True
    work: PositiveFloat = 15.0

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        check_size(observation, self.nodes)
        whole, observation = observation, replayable(observation, budget.seconds)
        classes, evidence = class_count(observation), read_evidence(observation)
        if evidence.distorted:
            warnings.warn(evidence.distorted, stacklevel=3)
        generator = torch_stream(seed, "graph")
        shape = self._node_count(observation, evidence), feature_count(observation)
        like = next(iter(observation.update.values()))
        features = (0.05 * torch.rand(shape, generator=generator)).to(like).requires_grad_()
        model = DenseModel(observation, evidence, features, project=False)
        start = random_guess(features.detach(), classes, generator)
        edges, targets = start.adjacency.requires_grad_(), start.targets.requires_grad_()
        variables = [features, edges, targets]
        optimizer = torch.optim.Adam([{"params": [features]}, {"params": variables[1:]}], eps=1e-12)
        observed = _direction(evidence.gradient, evidence).to(like)
        effort, cost, interrupted = Effort(budget, self.work), model.cost(start), False
        try:
            while not effort.spent():
                with torch.enable_grad():
                    made = _direction(model.gradient(Guess(symmetric(edges), targets)), evidence)
                    grads = torch.autograd.grad((made - observed).square().sum(), variables)
                for variable, grad in zip(variables, grads, strict=True):
                    variable.grad = grad.nan_to_num(0, 0, 0)
                cooling = (1 + math.cos(math.pi * effort.progress())) / 2
                for group, factor in zip(optimizer.param_groups, (0.3, 1), strict=True):
                    group["lr"] = factor * self.step_size * cooling
                optimizer.step()
                edges.data.clamp_(0, 1)
                targets.data.copy_(within_simplex(targets.data))
                if self.bounded:
                    features.data.clamp_(0, 1)
                effort.spend(cost)
        except KeyboardInterrupt:
            interrupted = True

        guess = Guess(symmetric(edges.detach()), targets.detach())
        inputs, edge_index, labels = features.detach(), guess.edge_index(), guess.labels()
        verifier = Verifier(observation)
        distance = verifier(inputs, edge_index, labels)
        ignored = [
            *unused_attachments(whole),
            *undeclared_stages(whole),
            *left_for_time(whole, observation),
            *filter(None, [evidence.distorted]),
        ]
        if observation.labels is not None:
            ignored.append("It used the granted labels only to count the nodes.")
        details = {
            "ignored": ignored,
            "verified": distance <= verifier.tolerance,
            "interrupted": interrupted,
            "nodes": len(inputs),
            "steps": effort.steps,
            "edge_scores": guess.adjacency.double().round(decimals=3).tolist(),
        }
        return Reconstruction(
            inputs.cpu(), labels.cpu(), "graph-matching", distance, edge_index.cpu(), details
        )

    def _node_count(self, observation: Observation, evidence: Evidence) -> int:
        granted = granted_labels(observation)
        if granted is not None and self.nodes not in (None, len(granted)):
            raise InputError(f"nodes is {self.nodes}, but {len(granted)} labels are granted.")
        if granted is not None:
            return len(granted)
        return self.nodes or max(1, read_row_space(observation, evidence).rank)


def _direction(gradient: Params, evidence: Evidence) -> Tensor:
    parts = [gradient[name] * evidence.received.get(name, 1) for name in evidence.gradient]
    return torch.nn.functional.normalize(torch.cat([part.flatten() for part in parts]), dim=0)
