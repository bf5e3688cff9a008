"""Features from the row space, then edges and labels from the model on a dense adjacency."""

import math
import warnings
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from harness.core.errors import InputError
from harness.observation import Observation
from harness.tasks.task import IGNORED

from ..attack import ATTACKS, Attack, Budget, Reconstruction
from ..distortion import distortion_of
from ..effort import Effort
from ..ignored import left_for_time, undeclared_stages, unused_attachments, unused_tensors
from ..steps import replayable
from .client.evidence import Evidence, read_evidence
from .client.victim import (
    as_data,
    class_count,
    deterministic_copy,
    entry_weights,
    feature_count,
    granted_labels,
)
from .dense.layers import UnsupportedModelError
from .edges.attempts import Attempts
from .edges.structure import from_span, from_sparse
from .nodes.features import Features, recover_features
from .row_space import RowSpace, read_row_space
from .size import check_size


@ATTACKS.register("graph-recovery")
class GraphRecovery(Attack):
    """Rebuild a graph's nodes, edges and labels. It is the default attack on a graph.

    It stops once its graph reproduces the update, or stops improving. The result's `inputs` hold a
    row of features for each node, in no particular order, and its `labels` are -100 for nodes that
    seem unlabelled. `edge_index` has each edge in both directions, unless a directed graph was
    verified, and is None if no edges were recovered. `mismatch` is the relative distance of the
    replayed update from the observed one, or 1 if there are no edges to replay. The `details` hold:

    - `verified`: whether a replay through the model's own layers matches to rounding error, and
      within 0.1%. The update then cannot tell the result from the truth. The truth may still have
      nodes that no labelled node reaches, or be several identical copies of the result.
    - `ambiguous_labels`: nodes of a verified graph that can trade labels with a neighbour and still
      match.
    - `nodes` and `rank`: the estimated number of nodes, and the rank of the first layer's update.
    - `rank_saturated`: whether that rank is all that the layer allows, so that there may be more
      nodes.
    - `words_in_use`: the features that some node uses.
    - `class_counts`: the labelled nodes of each class. Without edges it is an estimate, or None.
    - `edge_scores`: a matrix in [0, 1], the mean of the relaxed and the final adjacency.
    - `feature_route` and `feature_scaling`: how the features were found, and which size of row
      fitted.
    - `skipped`: a reason for each stage that did not run.
    - `interrupted`: whether Ctrl-C ended the attack, so that this is the best so far.

    Granted labels are one for each node, with -100 for none, and their order is not used. Fewer
    labels than the update proves there are nodes are an error, and any other difference gives a
    warning.

    Args:
        work: The most that the search for edges may do without a time budget. The search for
            features may do half as much besides. It is in nominal seconds of one core, which are
            counted from the sizes of tensors and not by a clock, so a run repeats exactly.
    """

    work: PositiveFloat = 15.0

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        check_size(observation)
        whole, observation = observation, replayable(observation, budget.seconds)
        classes = class_count(observation)
        granted = granted_labels(observation)
        evidence = read_evidence(observation)
        space = read_row_space(observation, evidence)
        effort = Effort(budget, self.work)
        tries = Attempts(observation, evidence, effort, seed)
        found = Features(space.basis, "span", False)
        skipped: dict[str, str] = {}
        counted = tries.exact and not space.truncated and not observation.caveats
        counted &= not distortion_of(observation).unknown
        if granted is not None and counted and len(granted) < space.rank:
            raise InputError(
                f"{len(granted)} labels are granted, and the update shows at least {space.rank} "
                f"nodes. Grant one label a node, with {IGNORED} for a node that has none."
            )
        try:
            if space.rank:
                found = recover_features(space, effort.prelude(0.5))
                rows = _as_inputs(observation, space, found)
                if found.route == "span":
                    skipped["sparse features"] = _why_not_sparse(space)
                if evidence.distorted:
                    raise UnsupportedModelError(f"Edges cannot be recovered. {evidence.distorted}")
                if found.route == "span":
                    from_span(tries, rows)
                else:
                    from_sparse(tries, rows, found.complete)
            else:
                reason = "Nothing in the first layer's update stands out of the noise."
                skipped = {"sparse features": reason, "edges": reason}
        except UnsupportedModelError as refusal:
            skipped["edges"] = str(refusal)
            warnings.warn(str(refusal), stacklevel=3)
        except KeyboardInterrupt:
            effort.interrupted = True
            if tries.kept is None:
                skipped["edges"] = "Interrupted before the first fit began."

        details: dict[str, Any] = {
            "verified": tries.verified,
            "ambiguous_labels": tries.ambiguous_labels(),
            "interrupted": effort.interrupted,
            "rank": space.rank,
            "rank_saturated": space.saturated,
            "words_in_use": space.words.tolist(),
            "feature_route": found.route,
            "skipped": skipped,
            "steps": effort.steps,
        }
        best = tries.kept
        if best is None:
            inputs, edges, distance = _as_inputs(observation, space, found), None, 1.0
            labels = torch.full((len(inputs),), IGNORED)
            counts = _counts_from_bias(observation, evidence, inputs, classes)
        else:
            inputs, edges, distance = best.features, best.hard.edge_index().cpu(), best.distance
            labels = best.hard.labels().cpu()
            counts = labels[labels != IGNORED].bincount(minlength=classes).tolist()
            scores = (best.soft.adjacency + best.hard.adjacency) / 2
            details["edge_scores"] = scores.double().round(decimals=3).tolist()
            details["feature_scaling"] = best.scaling
        details |= {"nodes": len(inputs), "class_counts": counts}
        details["ignored"] = ignored = [
            *unused_attachments(whole),
            *undeclared_stages(whole),
            *left_for_time(whole, observation),
        ]
        if best is None:
            why = "without a fit of the edges, only the layers that read the features help"
            ignored += unused_tensors(whole, entry_weights(whole), why)
            ignored += [skipped["edges"]] if "edges" in skipped else []
            ignored += ["It did not use the granted labels."] if granted is not None else []
        elif granted is not None and len(granted) != len(inputs):
            ignored.append(
                f"{len(granted)} labels are granted, one a node, but {len(inputs)} nodes were "
                "recovered. Each takes the label that fits it best, or none once they run out."
            )
            warnings.warn(ignored[-1], stacklevel=3)
        if not effort.interrupted:
            budget.report(1)
        return Reconstruction(inputs.cpu(), labels, "graph-recovery", distance, edges, details)


def _as_inputs(observation: Observation, space: RowSpace, found: Features) -> Tensor:
    rows = found.rows
    if found.route == "span":
        rows = rows * math.sqrt(rows.shape[1])  # Entries of about 1.
        granted = 0 if observation.labels is None else len(observation.labels)
        if 0 < len(rows) < granted:
            rows = rows[torch.arange(granted) % len(rows)]
    weight = next(iter(observation.update.values()))
    return space.widened(rows, feature_count(observation)).to(weight)


def _why_not_sparse(space: RowSpace) -> str:
    if space.saturated:
        return (
            f"The rank, {space.rank}, is all that the first layer allows, and too few words belong "
            "to one node alone. The features were fitted, and there may be more nodes."
        )
    return "No sparse, non-negative rows span the update. The features were fitted in its span."


def _counts_from_bias(
    observation: Observation, evidence: Evidence, features: Tensor, classes: int
) -> list[int] | None:
    """The output bias's gradient is the mean prediction less the share of each class."""
    biases = [g for n, g in evidence.gradient.items() if g.shape == (classes,) and "bias" in n]
    if not biases or evidence.scaled or len(features) < 2:
        return None
    with torch.no_grad():
        graph = as_data(features, features.new_zeros(2, 0, dtype=torch.long))
        predicted = deterministic_copy(observation.model)(graph).softmax(1).mean(0)
    return ((predicted - biases[-1]).clamp(0, 1) * len(features)).round().long().tolist()
