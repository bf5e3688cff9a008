"""Attacks go by what a stage declares, never by its class."""

import pytest
import torch
from graph_victims import CLASSES, WORDS, Stack, assert_exact, observe, private_graph
from torch import nn
from torch_geometric.nn import GCNConv
from victims import gradient_victim, score, small_cnn

import attacks
from attacks.graphs.client.evidence import read_evidence
from attacks.images.matching.problem import Problem
from harness import Channel, Distortion, Observation
from harness.channel.compressor import Compressor
from harness.channel.defences import Defence


class Largest(Compressor):
    """Top-k, written anew and with no stand-in."""

    compression_param_names = ("values",)

    def encode(self, tensor, generator):
        ranks = tensor.abs().flatten().argsort(descending=True, stable=True).argsort()
        return {"values": tensor * (ranks < tensor.numel() / 4).view_as(tensor)}

    def decode(self, parts, shape):
        return parts["values"]

    def distortion(self):
        return Distortion(masked=True, keeps_largest=True)


class UndeclaredLargest(Largest):
    pass


class Shorten(Defence):
    """Clipping, likewise."""

    def apply(self, update, generator):
        length = torch.cat([tensor.flatten() for tensor in update.values()]).norm()
        return {name: tensor * 0.01 / length for name, tensor in update.items()}

    def distortion(self):
        return Distortion(scaled=True)


class Identity(Defence):
    def apply(self, update, generator):
        return update


class Jitter(Defence):
    def apply(self, update, generator):
        return {n: t + 0.1 * torch.randn(t.shape, generator=generator) for n, t in update.items()}


TOP_K = Channel(compressor={"name": "topk", "ratio": 0.25, "per_tensor": True})
ALIKE = {
    "top-k": (TOP_K, Channel(compressor=Largest())),
    "clip": (Channel(defences=[{"name": "clip", "norm": 0.01}]), Channel(defences=[Shorten()])),
}


def match(seen, iterations=100):
    return attacks.invert(seen, method={"name": "matching", "iterations": iterations})


def through(channel, seen):
    return Observation.from_gradient(seen.model, seen.update, seen.inputs, channel=channel)


def gcn():
    return Stack(GCNConv(WORDS, 32), GCNConv(32, CLASSES))


@pytest.mark.parametrize("kind", ALIKE)
def test_images_are_attacked_as_under_the_built_in(kind):
    seen, images, _ = gradient_victim(small_cnn(), 2)
    built_in, own = (match(through(channel, seen)) for channel in ALIKE[kind])
    assert score(own, images) > score(built_in, images) - 1
    assert own.details["ignored"] == own.details["approximations"] == []


@pytest.mark.parametrize("kind", ALIKE)
def test_a_graphs_update_is_read_as_under_the_built_in(kind):
    seen = observe(gcn(), *private_graph())
    built_in, own = (read_evidence(through(channel, seen)) for channel in ALIKE[kind])
    torch.testing.assert_close(own.gradient, built_in.gradient, atol=1e-6, rtol=1e-4)
    assert (own.scaled, own.verifiable, own.noise) == (kind == "clip", True, built_in.noise)
    assert own.omitted["second.lin.weight"] == pytest.approx(built_in.omitted["second.lin.weight"])


def test_a_graph_is_verified_under_a_declared_scaling():
    graph = private_graph()
    assert_exact(attacks.invert(observe(gcn(), *graph, channel=ALIKE["clip"][1])), graph)


def test_an_undeclared_identity_leaks_all_and_is_named():
    channel, graph = Channel(defences=[Identity()]), private_graph()
    seen, images, _ = gradient_victim(small_cnn(nn.Tanh), 1, channel=channel)
    assert not Problem(seen).is_reproducible
    found = match(seen, 200)
    assert score(found, images) > 60
    assert found.details["head_solved"]
    assert found.details["ignored"] == []
    assert "'Identity'" in found.details["approximations"][0]
    found = attacks.invert(observe(gcn(), *graph, channel=channel))
    assert_exact(found, graph)
    assert found.details["ignored"] == []


@pytest.mark.parametrize(
    "channel", [Channel(defences=[Jitter()]), Channel(compressor=UndeclaredLargest())]
)
def test_an_undeclared_distortion_gets_no_exact_short_cut(channel):
    seen = gradient_victim(small_cnn(nn.Tanh), 2, channel=channel)[0]
    details = match(seen, 2).details
    assert details["approximate"]
    assert not details["head_solved"]
    assert len(details["adapted"]) == 1


def test_a_random_mask_after_top_k_no_longer_keeps_the_largest():
    top_k = TOP_K.distortion()
    assert top_k.then(Distortion(noise=1.0)).keeps_largest
    assert not top_k.then(Distortion(masked=True)).keeps_largest
