"""Every attack says what it was given and did not use."""

import copy
from dataclasses import replace

import pytest
import torch
import torch_geometric.nn as pyg
from graph_victims import CLASSES, WORDS, Stack, observe, private_graph
from torch import nn
from victims import examples_of, gradient_victim, small_cnn, training_victim

import attacks
import scenarios
from harness import Channel, LocalTraining, Observation
from harness.channel.compressor import Compressor
from harness.channel.defences import Defence
from harness.channel.messages import joined
from harness.channel.payload import fingerprint
from harness.training.local import trainable_parameters
from scenarios.audits.attack import _as_if_dense
from scenarios.cli.output import print_table
from scenarios.reports.attack_table import attack_table
from scenarios.victims.imported import import_observation

MATCHING = ["matching", "dlg", "idlg", "inverting-gradients", "see-through"]


class Shuffle(Defence):
    def apply(self, update, generator):
        return {n: t[torch.randperm(len(t), generator=generator)] for n, t in update.items()}


class Darken(Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs / 2, targets


class Halves(Compressor):
    compression_param_names = ("values",)

    def encode(self, tensor, generator):
        return {"values": tensor.half()}

    def decode(self, parts, shape):
        return parts["values"]


def ignored(observation, name, **settings):
    settings = settings | {"iterations": 2} if name in [*MATCHING, "sme"] else settings
    return attacks.invert(observation, method={"name": name, **settings}).details["ignored"]


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 60), nn.ReLU(), nn.Linear(60, 4))


@pytest.mark.parametrize("name", MATCHING)
def test_a_channel_is_named_unless_it_is_modelled(name):
    known = Channel(compressor="topk", defences=["clip", "noise"])
    seen = gradient_victim(small_cnn(), 1, channel=known)[0]
    assert ignored(seen, name) == []
    assert ignored(seen, name, channel_aware=False) == [
        "It did not model the defence 'clip'.",
        "It did not model the defence 'noise'.",
        "It did not model the compressor 'topk'.",
    ]
    own = Channel(compressor=Halves(), defences=[Shuffle()])
    assert ignored(gradient_victim(small_cnn(), 1, channel=own)[0], name) == [
        "It did not model the defence 'Shuffle'."
    ]


def test_the_surrogate_of_a_sum_leaves_out_the_clients_channels():
    model, channel = small_cnn(), Channel(defences=["clip"])
    replies = [training_victim(model, 1, LocalTraining(), channel=channel)[0] for _ in range(2)]
    total = Observation.from_sum(replies)
    assert ignored(total, "matching") == []
    assert ignored(total, "sme") == ["It did not model the defence 'clip'."]


def test_a_defence_of_the_batch_is_modelled_only_by_a_replay():
    seen = training_victim(small_cnn(), 1, LocalTraining())[0]
    seen = replace(seen, channel=Channel(defences=[Darken()]))
    assert ignored(seen, "matching") == []
    assert ignored(seen, "sme") == ["It did not model the defence 'Darken'."]


def test_an_algorithms_extras_are_named():
    seen, extras = gradient_victim(small_cnn(), 1)[0], {"control": torch.ones(2)}
    origin = fingerprint(trainable_parameters(seen.model))
    payload, _ = seen.channel.send(joined(seen.update, extras), origin=origin, seed=0)
    seen = replace(seen, payload=payload, broadcast_extras=extras)
    assert _as_if_dense(seen).extras.keys() == {"control"}
    assert ignored(seen, "matching") == ["It did not use the client's extras (control)."]


def test_skipped_norm_layers_are_named():
    (sentence,) = ignored(gradient_victim(small_cnn(norm=True), 1)[0], "matching")
    assert "2 of the update's 6 tensors (1.weight, 1.bias)" in sentence


def test_granted_statistics_are_named_unless_they_are_used():
    seen = training_victim(small_cnn(norm=True).train(), 2, LocalTraining(), statistics=True)[0]
    unused = ["It did not use the granted statistics (1.running_mean, 1.running_var)."]
    assert ignored(seen, "matching") == ignored(seen, "see-through") == []
    assert ignored(seen, "matching", route="surrogate") == ignored(seen, "idlg") == unused
    assert ignored(seen, "see-through", batch_norm=0) == unused


def test_the_closed_form_names_other_layers_and_missing_images():
    examples, model = examples_of(1).subset(torch.tensor([0, 0])), mlp()
    batch, labels = examples.batch()
    nn.functional.cross_entropy(model(batch), labels).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    seen = Observation.from_gradient(model, gradient, examples.description())
    layers, images = ignored(seen, "closed-form")
    assert "(3.weight, 3.bias)" in layers
    assert "Only 1 of the 2 images" in images


def test_graph_attacks_name_layers_and_labels():
    graph = private_graph()
    model = Stack(pyg.GCNConv(WORDS, 32), pyg.GCNConv(32, CLASSES))
    seen = observe(copy.deepcopy(model), *graph, labels=graph[1])
    assert ignored(seen, "graph-recovery", work=0.1) == []
    assert ignored(seen, "graph-matching", work=0.01) == [
        "It used the granted labels only to count the nodes."
    ]
    model.second = pyg.SGConv(32, CLASSES)
    with pytest.warns(UserWarning, match="SGConv"):
        layers, why, labels = ignored(observe(model, *graph, labels=graph[1]), "graph-recovery")
    assert "second.lin.weight" in layers
    assert "first.lin.weight" not in layers
    assert "SGConv" in why
    assert labels == "It did not use the granted labels."


def test_the_console_and_the_report_show_it(tmp_path, capsys):
    model = small_cnn()
    seen = gradient_victim(model, 1, channel=Channel(compressor="topk"))[0]
    seen.save(file := tmp_path / "message.safetensors")
    run = import_observation(
        file, tmp_path / "run", model=model, needs_channel=True, overwrite=False
    )
    method = {"name": "matching", "iterations": 2}
    aware, naive = results = scenarios.audit(run, method=method, naive=True, model=model)
    assert aware["details"]["ignored"] == []
    assert naive["details"]["ignored"] == ["It did not model the compressor 'topk'."]
    print_table(attack_table(results))
    assert "(naive): It did not model the compressor 'topk'." in capsys.readouterr().out
    assert scenarios.write_report(run).read_text().count("It did not model the compressor") == 1
