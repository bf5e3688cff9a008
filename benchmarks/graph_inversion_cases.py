"""Breadth-first subgraphs, and what a client sends for each under each condition."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from graph_inversion_generated import GENERATED
from scipy.sparse.csgraph import connected_components
from torch.nn.functional import cross_entropy, normalize

from harness.channel.channel import Channel
from harness.core.randomness import borrowed_torch_generator, derive_seed, numpy_stream
from harness.data.dataset import DATASETS
from harness.modalities.graphs.data import GraphData
from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.graphs.gat import GAT
from harness.observation import Observation
from harness.tasks.task import IGNORED
from harness.training.local import LocalTraining
from harness.training.optimizers import OptimizerConfig


@dataclass(frozen=True)
class Condition:
    """Unless it says otherwise: one plain gradient of an untrained GAT without dropout."""

    nodes: int
    graphs: int = 20
    source: str = "Cora"
    normalised: bool = False
    labelled: float = 1.0
    trained: bool = False
    dropout: float = 0.0
    steps: int | None = None
    compressor: Mapping[str, Any] | None = None


CONDITIONS = {
    "10 nodes": Condition(10, 50),
    "20 nodes": Condition(20, 50),
    "40 nodes": Condition(40, 50),
    "60 nodes": Condition(60, 40),
    "120 nodes": Condition(120, 10),
    "20 nodes, trained model": Condition(20, 40, trained=True),
    "20 nodes, dropout 0.4": Condition(20, 40, dropout=0.4),
    "20 nodes, trained model, dropout 0.4": Condition(20, 40, trained=True, dropout=0.4),
    "20 nodes, dropout 0.4, half labelled": Condition(20, dropout=0.4, labelled=0.5),
    "20 nodes, five local steps": Condition(20, steps=5),
    "20 nodes, top 10%": Condition(20, compressor={"name": "topk", "ratio": 0.1}),
    "20 nodes, 8 bits": Condition(20, compressor={"name": "quantize", "bits": 8}),
    "Generated CiteSeer-like, 0/1": Condition(20, source="CiteSeer-like"),
    "Generated CiteSeer-like, unit sum": Condition(20, source="CiteSeer-like", normalised=True),
    "Generated PubMed-like, tf-idf": Condition(20, source="PubMed-like"),
    "Generated PubMed-like, unit sum": Condition(20, source="PubMed-like", normalised=True),
}


class Cases:
    """Roots are odd node numbers. The attack's constants were tuned on even ones: `tuning`."""

    def __init__(self, root: Path, tuning: bool = False) -> None:
        self._root, self._tuning = root, tuning
        self._sources: dict[str, GraphData] = {}
        self._trained: dict[tuple[str, bool], GAT] = {}

    def whole(self, condition: Condition) -> GraphData:
        name = condition.source
        if name not in self._sources:
            recipe = GENERATED.get(name)
            data = recipe.generate() if recipe else DATASETS.build(name.lower()).load(self._root)
            assert isinstance(data, GraphData)
            self._sources[name] = data
        data = self._sources[name]
        return replace(data, features=normalize(data.features, 1)) if condition.normalised else data

    def build(self, condition: Condition, index: int) -> tuple[Observation, GraphExamples]:
        graph = self.subgraph(condition, index)
        channel = Channel(compressor=condition.compressor or "dense")
        purpose = "tuning model" if self._tuning else "benchmark model"
        with borrowed_torch_generator(derive_seed(index, purpose, condition.nodes)):
            model = self._trained_model(condition) if condition.trained else self._model(condition)
            if condition.steps is None:
                inputs, targets = graph.batch()
                weights = dict(model.named_parameters())
                grads = torch.autograd.grad(
                    cross_entropy(model(inputs), targets), [*weights.values()]
                )
                gradient = dict(zip(weights, grads, strict=True))
                seen = Observation.from_gradient(
                    model, gradient, graph.description(), channel=channel, seed=index
                )
                return seen, graph
            optimizer = OptimizerConfig(optimizer="sgd", learning_rate=0.1, weight_decay=5e-4)
            training = LocalTraining(optimizer=optimizer, batch_size=None, epochs=condition.steps)
            client = copy.deepcopy(model)
            training.run(client, graph)
            return Observation.from_weights(model, client, graph.description(), training), graph

    def subgraph(self, condition: Condition, index: int) -> GraphExamples:
        """The first nodes that a breadth-first walk meets."""
        data, nodes = self.whole(condition), condition.nodes
        adjacency = data.adjacency()
        _, components = connected_components(adjacency)
        large = torch.from_numpy(components).bincount()[components] >= nodes
        roots = [node for node in large.nonzero()[:, 0].tolist() if node % 2 != self._tuning]
        found = [int(numpy_stream(0, "benchmark roots", nodes).permutation(roots)[index])]
        rng = numpy_stream(index, "benchmark walk", nodes)
        for node in found:
            if len(found) >= nodes:
                break
            near = adjacency.indices[adjacency.indptr[node] : adjacency.indptr[node + 1]]
            found += [other for other in rng.permutation(near).tolist() if other not in found]
        rows = torch.tensor(sorted(found[:nodes]))
        shard = data.shard(rows)
        labelled = torch.from_numpy(rng.permutation(nodes) < condition.labelled * nodes)
        labels = data.labels[rows].where(labelled, IGNORED)
        return GraphExamples.of(shard.features, shard.edge_index, labels)

    def _model(self, condition: Condition) -> GAT:
        data = self.whole(condition)
        return GAT(data.inputs.num_features, len(data.class_names), dropout=condition.dropout)

    def _trained_model(self, condition: Condition) -> GAT:
        """50 epochs of Adam on the standard split, with dropout."""
        key, data = (condition.source, condition.normalised), self.whole(condition)
        if key not in self._trained:
            with borrowed_torch_generator(int(self._tuning)):
                model = self._model(replace(condition, dropout=0.4))
                optimizer = OptimizerConfig(optimizer="adam", learning_rate=5e-3, weight_decay=5e-4)
                whole = data.shard(torch.arange(len(data.labels)))
                LocalTraining(optimizer=optimizer, batch_size=None, epochs=50).run(model, whole)
            self._trained[key] = model
        trained = self._model(condition)
        trained.load_state_dict(self._trained[key].state_dict())
        return trained
