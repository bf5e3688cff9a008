"""A defence's own code is enough to attack it."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from graph_victims import CLASSES, WORDS, Stack, assert_exact, observe, private_graph
from own_defences import INVERTIBLE, Each, RandomRow, Whole, drawn, fixed, in_numpy, public
from table_victims import mixed, victim
from torch_geometric.nn import GCNConv
from victims import examples_of, gradient_victim, score, small_cnn, training_victim

import attacks
from attacks.images.labels import recover_labels
from attacks.images.matching.problem import Problem
from attacks.replay import Replay
from attacks.stand_in import undone, unmodelled
from harness import Channel, Defence, Distortion, ImageExamples, LocalTraining, Observation
from harness.channel.compressor import Compressor

THREE = "tenth", "flip", "row"


@pytest.fixture
def plain():
    """An undefended message, and the examples behind it."""
    seen, images, labels = gradient_victim(small_cnn(), 2)
    return seen, ImageExamples(images, labels, seen.inputs)


def through(seen, *defences, compressor="dense", seed=7):
    channel = Channel(defences=defences, compressor=compressor)
    update = copy.deepcopy(seen.update)
    return Observation.from_gradient(seen.model, update, seen.inputs, channel=channel, seed=seed)


def flat(update):
    return torch.cat([tensor.flatten() for tensor in update.values()])


@torch.no_grad()
def distance(update, other):
    return float((flat(update) - flat(other)).norm() / flat(other).norm())


def match(seen, iterations=40, **settings):
    return attacks.invert(seen, method={"name": "matching", "iterations": iterations, **settings})


@pytest.mark.parametrize("name", INVERTIBLE)
def test_a_public_map_is_undone(plain, name):
    seen, examples = plain
    defended = through(seen, INVERTIBLE[name])
    assert distance(undone(defended).update, seen.update) < 1e-4
    assert undone(defended).channel.is_dense
    assert unmodelled(defended) == []
    assert distance(Replay(defended)(examples), defended.update) < 1e-4


def test_chains_are_undone_across_defences_and_within_one(plain):
    names = "row", "cube", "flip", "permutation", "tenth"
    chain = through(plain[0], *(INVERTIBLE[name] for name in names))
    assert distance(undone(chain).update, plain[0].update) < 1e-4
    within = through(plain[0], fixed(lambda t: INVERTIBLE["rotation"].change(t, None) ** 3))
    assert distance(undone(within).update, plain[0].update) < 0.05


class Helpful(Defence):
    def apply(self, update, generator):
        return self.stand_in(update)

    def stand_in(self, update):
        return INVERTIBLE["flip"].apply(update, None)


class Modest(Helpful):
    def distortion(self):
        return Distortion(scaled=True)


class NoisyRow(RandomRow):
    def distortion(self):
        return Distortion(noise=1.0)


@pytest.mark.parametrize("defence", [*map(INVERTIBLE.get, THREE), Helpful(), Modest(), NoisyRow()])
def test_the_labels_and_the_head_are_read_whatever_the_author_says(plain, defence):
    seen, examples = plain
    defended = through(seen, defence)
    assert recover_labels(defended, seen.inputs).tolist() == sorted(examples.labels.tolist())
    torch.testing.assert_close(
        Problem(undone(defended)).head.features, Problem(seen).head.features, atol=1e-3, rtol=0
    )


def test_images_come_back_as_from_the_undefended_message(plain):
    seen, examples = plain
    defended = through(seen, *map(INVERTIBLE.get, reversed(THREE)))
    found, naive = match(defended), match(defended, channel_aware=False)
    assert score(found, examples.images) > score(match(seen), examples.images) - 2
    assert score(found, examples.images) > score(naive, examples.images) + 5
    assert "undid the public map of the defence 'Each'" in found.details["adapted"][0]
    assert "adapted" not in naive.details


@pytest.mark.parametrize("name", THREE)
def test_rows_and_graphs_are_solved_exactly(name):
    channel, (rows, inputs), graph = Channel(defences=[INVERTIBLE[name]]), mixed(3), private_graph()
    found = attacks.invert(victim(rows, inputs, widths=(64,), channel=channel)[0])
    assert found.details["verified"]
    assert torch.cdist(rows, found.inputs).min(1).values.max() < 1e-2
    model = Stack(GCNConv(WORDS, 32), GCNConv(32, CLASSES))
    assert_exact(attacks.invert(observe(model, *graph, channel=channel)), graph)


@pytest.mark.parametrize("compressor", ["topk", "quantize", "sign", "lowrank"])
@pytest.mark.parametrize("name", ["flip", "mask", "cube", "numpy-rotation"])
def test_the_truth_explains_a_message_that_was_compressed_afterwards(plain, name, compressor):
    seen, examples = plain
    message = undone(through(seen, INVERTIBLE[name], compressor=compressor))
    other = replace(examples, images=examples.images.flip(-1))
    assert distance(Replay(message)(examples), message.update) < 1e-4
    assert distance(Replay(message)(other), message.update) > 1e-3


def test_top_k_after_a_flip_is_top_k(plain):
    message = undone(through(plain[0], INVERTIBLE["flip"], compressor="topk"))
    control = through(plain[0], compressor="topk")
    torch.testing.assert_close(message.update, control.update)
    assert message.channel.distortion() == control.channel.distortion()


def test_a_mask_is_read_from_behind_a_rotation(plain):
    message = undone(through(plain[0], "prune", INVERTIBLE["rotation"]))
    assert torch.equal(flat(message.update) != 0, flat(through(plain[0], "prune").update) != 0)
    assert distance(Replay(message)(plain[1]), message.update) < 1e-4


def test_a_rotation_before_a_compressor_is_differentiated(plain):
    seen, examples = plain
    compressor = {"name": "topk", "ratio": 0.5}
    found = match(through(seen, INVERTIBLE["rotation"], compressor=compressor))
    control = match(through(seen, compressor=compressor))
    assert score(found, examples.images) > score(control, examples.images) - 3


def test_a_sum_is_undone_only_under_an_affine_map():
    def total(*defences):
        torch.manual_seed(0)
        model, channel = small_cnn(), Channel(defences=defences)
        options = {"training": LocalTraining(), "channel": channel}
        return Observation.from_sum(
            [training_victim(model, 1, seed=n, **options)[0] for n in (1, 2)]
        )

    message = undone(total(RandomRow(std=0.01), INVERTIBLE["flip"]))
    assert distance(message.update, total().update) < 1e-4
    cubes = total(INVERTIBLE["cube"])
    torch.testing.assert_close(undone(cubes).update, cubes.update, atol=0, rtol=0)


NOISY = {
    "own generator": Each(change=lambda t, g: t + 0.05 * drawn(t, g)),
    "global generator": fixed(lambda t: t + 0.05 * torch.randn_like(t)),
    "no seed": in_numpy(lambda a: a + np.random.default_rng().normal(0, 0.05, a.shape)),
    "after a flip": Each(change=lambda t, g: t * public(t).sign() + 0.05 * drawn(t, g)),
}


@pytest.mark.parametrize("name", NOISY)
def test_undeclared_noise_is_measured_and_not_replayed(plain, name):
    seen, examples = plain
    defended = through(seen, NOISY[name])
    message = undone(defended)
    assert message.channel.distortion().noise == pytest.approx(0.05, rel=0.1)
    assert distance(Replay(message)(examples), seen.update) < 1e-4


FITTED = {
    "one scale": Whole(change=lambda t, g: t * (2 * drawn(t[0], g)).exp()),
    "a scale each": Each(change=lambda t, g: t * drawn(t.sum(), g).exp()),
    "a scale and a flip": Whole(change=lambda t, g: t * public(t).sign() * drawn(t[0], g).exp()),
    "dropout": Each(change=lambda t, g: 2 * t * (drawn(t, g) > 0)),
    "clipping": in_numpy(lambda a: a * min(1, 0.1 / np.linalg.norm(a)), Whole),
    "clamping": fixed(lambda t: t.clamp(-0.05, 0.05)),
    "rounding": in_numpy(lambda a: a.round(1)),
}


@pytest.mark.parametrize("name", FITTED)
def test_what_cannot_be_undone_is_fitted_or_imitated(plain, name):
    seen, examples = plain
    defended = through(seen, FITTED[name])
    assert unmodelled(defended) == []
    assert not undone(defended).channel.distortion().exact
    assert distance(Replay(defended)(examples), defended.update) < 1e-4
    pixels = examples.images.flip(-1).requires_grad_()
    missed = flat(Replay(defended)(replace(examples, images=pixels))) - flat(defended.update)
    assert torch.autograd.grad(missed.square().sum(), pixels)[0].any()


def test_the_head_is_split_under_a_secret_scale(plain):
    found, meant = (
        Problem(undone(seen)).head for seen in (through(plain[0], FITTED["one scale"]), plain[0])
    )
    torch.testing.assert_close(found.features, meant.features, atol=1e-3, rtol=0)


class OnlyForTheClient(Defence):
    keys: list[int]

    def apply(self, update, generator):
        self.keys.pop()
        return update


class Blend(Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs + torch.rand(inputs.shape, generator=generator), targets


HOPELESS = {
    "private random draws": Each(change=lambda t, g: t * drawn(t, g).sign()),
    "depends on private": Whole(change=lambda t, g: t[torch.randperm(len(t), generator=g)]),
    "no way to undo": fixed(torch.abs),
    "far from the identity": fixed(lambda t: (1000 * t).sin()),
    "raised IndexError": OnlyForTheClient(keys=[1]),
    "within the client's steps": Blend(),
}


@pytest.mark.parametrize("cause", HOPELESS)
def test_what_is_not_modelled_is_named_with_its_cause(plain, cause):
    defended = through(plain[0], HOPELESS[cause])
    (sentence,) = unmodelled(defended)
    assert cause in sentence
    assert type(HOPELESS[cause]).__name__ in sentence
    assert unmodelled(undone(defended)) == [sentence]
    assert match(defended, 1).inputs.isfinite().all()


def test_a_random_mask_under_noise_is_not_modelled(plain):
    (sentence,) = unmodelled(through(plain[0], FITTED["dropout"], "noise"))
    assert "does not show the mask" in sentence


class Negated(Compressor):
    compression_param_names = ("values",)

    def encode(self, tensor, generator):
        return {"values": -tensor}

    def decode(self, parts, shape):
        return parts["values"]


def test_a_compressor_is_tried_out_too(plain):
    assert distance(undone(through(plain[0], compressor=Negated())).update, plain[0].update) == 0


class InEachStep(Defence):
    defence: Defence

    def defend_gradient(self, gradient, step):
        return self.defence.apply(gradient, step.generator)


@pytest.mark.parametrize("name", [*THREE, "numpy-reversed"])
def test_a_map_of_the_gradient_is_undone_too(name):
    model, examples, channel = (
        small_cnn(),
        examples_of(2),
        Channel(defences=[InEachStep(defence=INVERTIBLE[name])]),
    )

    def message(channel, batch_size):
        optimizer = {"learning_rate": 0.01, "weight_decay": 0.0 if name == "row" else 0.1}
        training, client = (
            LocalTraining(optimizer=optimizer, batch_size=batch_size),
            copy.deepcopy(model),
        )
        training.run(client, examples, secret=torch.Generator(), defences=channel.defences)
        return Observation.from_weights(model, client, examples.inputs, training, channel=channel)

    assert distance(undone(message(channel, 2)).update, message(Channel(), 2).update) < 1e-3
    labels = recover_labels(message(channel, 1), examples.inputs)
    assert labels.tolist() == sorted(examples.labels.tolist())


def test_declared_stages_are_left_alone_and_no_random_state_moves(plain):
    built_in = through(plain[0], "clip", "noise", compressor="topk")
    assert undone(built_in) is built_in
    defended = through(plain[0], NOISY["global generator"])
    state, arrived = torch.get_rng_state(), flat(defended.update)
    undone(defended)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(flat(defended.update), arrived)


def test_noise_on_a_fixed_half_of_the_entries_leaves_the_other_half(plain):
    seen, examples = plain
    message = undone(through(seen, Each(change=lambda t, g: t + 9 * drawn(t, g) * (public(t) > 0))))
    weight = seen.update["3.weight"]
    torch.testing.assert_close(message.update["3.weight"], weight * (public(weight) <= 0))
    assert distance(Replay(message)(examples), message.update) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_and_empty_tensors(plain, dtype):
    model = copy.deepcopy(plain[0].model).to(dtype)
    model.register_parameter("marker", torch.nn.Parameter(torch.empty(0, dtype=dtype)))
    update = {"marker": model.marker.detach()} | {
        n: t.to(dtype) for n, t in plain[0].update.items()
    }
    seen = Observation.from_gradient(model, update, plain[0].inputs)
    message = undone(through(seen, fixed(lambda t: -0.1 * t.flip(0))))
    assert message.channel.is_dense
    assert distance(message.update, seen.update) < 2 * torch.finfo(dtype).eps
    assert unmodelled(through(seen, "clip", "noise")) == []
