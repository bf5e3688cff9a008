"""Small private graphs and users' own graph networks, for the tests of the graph attacks."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data

from attacks import score_graph
from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.graphs.inputs import GraphInput
from harness.observation import Observation

WORDS, CLASSES = 160, 4


class Stack(nn.Module):
    """Two layers behind `forward(x, edge_index)`."""

    def __init__(self, first, second, between=F.relu):
        super().__init__()
        self.first, self.second, self.between = first, second, between

    def forward(self, x, edge_index):
        return self.second(self.between(self.first(x, edge_index)), edge_index)


def private_graph(nodes=7, seed=0):
    """0/1 features, labels and the edges of a random tree with one cycle."""
    generator = torch.Generator().manual_seed(seed)
    features = (torch.rand(nodes, WORDS, generator=generator) < 0.08).float()
    pairs = [(n, int(torch.randint(n, (), generator=generator))) for n in range(1, nodes - 1)]
    edges = torch.tensor([*pairs, (nodes - 1, 0), (nodes - 1, nodes - 2)]).T
    labels = torch.randint(CLASSES, (nodes,), generator=generator)
    return features, labels, torch.cat([edges, edges.flip(0)], 1)


def observe(model, features, targets, edge_index, loss_fn=F.cross_entropy, **options):
    inputs = (features, edge_index)
    outputs = model(*inputs) if isinstance(model, Stack) else model(Data(*inputs))
    model.zero_grad()
    loss_fn(outputs, targets).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    described = GraphInput(features.shape[1])
    return Observation.from_gradient(model, gradient, described, loss_fn=loss_fn, **options)


def observe_training(model, training, features, labels, edge_index, **options):
    client = copy.deepcopy(model)
    training.run(client, GraphExamples.of(features, edge_index, labels))
    described = GraphInput(features.shape[1])
    return Observation.from_weights(model, client, described, training, **options)


def assert_exact(found, graph):
    assert score_graph(found, *graph)["exact_graph"] == 1
    assert found.details["verified"]
