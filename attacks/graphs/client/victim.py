"""A private copy of the client's model that takes `Data`, and what probing it shows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.graphs.inputs import GraphInput
from harness.models.copying import copy_model
from harness.observation import Observation
from harness.tasks.task import IGNORED
from meta.forward.special_modules import GRAPH_CACHES
from meta.internals import parameters_of

from ...replay import check_replayable, check_ties, without_randomness

PROBE_NODES = 6


def feature_count(observation: Observation) -> int:
    if not isinstance(observation.inputs, GraphInput):
        raise InputError("This attack rebuilds a graph, and the observed model takes none.")
    return observation.inputs.num_features


def as_data(features: Tensor, edge_index: Tensor) -> Any:
    from torch_geometric.data import Data  # Slow to import, and images never need it.

    return Data(x=features, edge_index=edge_index)


def deterministic_copy(model: nn.Module) -> nn.Module:
    """A copy without dropout or cached graphs. Its normalisation keeps the client's mode."""
    return without_randomness(_taking_data(model))


def probe_graph(observation: Observation) -> Any:
    """A small graph with uneven degrees, the same every time."""
    weight = next(iter(observation.update.values()))
    shape = PROBE_NODES, feature_count(observation)
    features = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    edges = torch.tensor([[0, 0, 0, 1, 3], [1, 2, 3, 2, 4]], device=weight.device)
    return as_data(features.to(weight), torch.cat([edges, edges.flip(0)], 1))


def class_count(observation: Observation) -> int:
    """Also checks that the model classifies the nodes of the described graph."""
    check_replayable(observation.model)
    try:
        with torch.no_grad():
            outputs = deterministic_copy(observation.model)(probe_graph(observation))
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise InputError(
            f"The model does not run on a graph with {feature_count(observation)} features a node, "
            f"as forward(data) or forward(x, edge_index): {error}"
        ) from error
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != PROBE_NODES:
        raise InputError("The model must return one tensor with a row of class scores a node.")
    check_ties(deterministic_copy(observation.model), probe_graph(observation))
    return outputs.shape[1]


def granted_labels(observation: Observation) -> Tensor | None:
    labels = observation.labels
    if labels is None:
        return None
    classes = class_count(observation)
    valid = (labels == IGNORED) | ((labels >= 0) & (labels < classes))
    if labels.ndim != 1 or labels.is_floating_point() or not len(labels) or not valid.all():
        raise InputError(
            f"The granted labels must be one class below {classes} a node, or {IGNORED} for none."
        )
    return labels


def has_dropout(observation: Observation) -> bool:
    """Whether the client's forward pass drew random numbers, which the attacker cannot know."""
    model, graph = _taking_data(observation.model), probe_graph(observation)
    with torch.no_grad():
        return not torch.allclose(model(graph), model(graph), rtol=1e-4, atol=1e-6)


def linear_inputs(model: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """What each plain linear layer that `run` calls exactly once receives, by its name."""
    from torch_geometric.nn import Linear

    seen: dict[str, list[Tensor]] = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda _, args, name=name: seen.setdefault(name, []).extend(args[:1])
        )
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Linear)
        and {"weight", "bias"} <= parameters_of(module).keys()
    ]
    try:
        with torch.enable_grad():
            run()
    finally:
        for hook in hooks:
            hook.remove()
    return {name: inputs[0] for name, inputs in seen.items() if len(inputs) == 1}


def entry_weights(observation: Observation) -> list[str]:
    """The observed weights that multiply the features before anything learned has."""
    model, graph = deterministic_copy(observation.model).requires_grad_(), probe_graph(observation)
    return [
        f"{name}.weight"
        for name, inputs in linear_inputs(model, lambda: model(graph)).items()
        if not inputs.requires_grad
        and inputs.shape[-1] == feature_count(observation)
        and f"{name}.weight" in observation.update
    ]


def _taking_data(model: nn.Module) -> nn.Module:
    private = copy_model(model)
    for module in private.modules():
        if caches := [name for name in GRAPH_CACHES if hasattr(module, name)]:
            vars(module).update(dict.fromkeys(caches), cached=False)
    parameters = inspect.signature(private.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p for p in named if p.default is p.empty]
    if len(required) > 1 or any(p.name == "edge_index" for p in parameters):
        private.register_forward_pre_hook(_unpack)
    return private


def _unpack(_: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    return args[0].x, args[0].edge_index
