"""Refuse a graph that is too large to attack, before anything of its size is allocated."""

from harness.core.memory import check_memory
from harness.observation import Observation

from ..steps import check_steps, step_count
from .client.victim import PROBE_NODES, feature_count

_BYTES_A_PAIR = 400
"""A dense adjacency for each head of each layer, with its first and second derivatives."""
_BYTES_A_FEATURE = 60


def check_size(observation: Observation, nodes: int | None = None) -> None:
    """Without granted labels or `nodes`, the width of the first layer bounds the nodes."""
    check_steps(observation)
    granted = 0 if observation.labels is None else len(observation.labels)
    nodes, features = max(nodes or 0, granted, PROBE_NODES), feature_count(observation)
    # Reading the update follows each step's gradient through all the later steps.
    steps = step_count(observation)
    check_memory(
        nodes * (_BYTES_A_PAIR * nodes + _BYTES_A_FEATURE * features) + 16 * steps**2,
        f"An attack on {nodes:,} nodes of {features:,} features, over {steps:,} steps,",
        "Attack a smaller graph (--max-examples, --examples or nodes), or fewer --epochs.",
        next(observation.model.parameters()).device,
    )
