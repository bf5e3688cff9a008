from dataclasses import replace
from itertools import count, islice

import pytest
import torch
from torch import nn
from victims import gain, gradient_victim, score, training_victim

import attacks
from attacks.attack import Budget
from attacks.images import domain, modality
from attacks.images.matching import GradientMatching
from attacks.layers import closed_form, reading
from attacks.layers.certificate import certify
from attacks.layers.closed_form import ClosedForm
from attacks.layers.low_rank import LowRank
from attacks.layers.rest import without_certified
from attacks.layers.separation import Split, splits
from harness import Channel, LocalTraining, Observation


def cnn(*after, before=nn.ReLU):
    front = nn.Conv2d(3, 8, 3, padding=1), before(), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(512, 128), *after or [nn.ReLU()], nn.Linear(128, 4))


def read(seen):
    return ClosedForm().read(seen, Budget(None))


def misses(split, model, seen, images):
    """For each row, how far it is from the nearest image's features, as a part of their length."""
    features = model[:3](seen.inputs.normalise(images)).detach().double()
    return (torch.cdist(split.features[:, :-1], features) / features.norm(dim=1)).amin(1)


def blended(seen, first=0, second=1, share=0.03):
    """The reading, with a little of one example's features in another's."""
    found = read(seen)
    factors = LowRank.of(found.layer.gradient, seen.inputs.count)
    errors = found.split.errors.clone()
    errors[second] -= share * errors[first]
    split = Split.of(factors, errors @ torch.linalg.pinv(factors.errors.points.T))
    return replace(found, split=split, certificate=certify(seen, found.layer, factors, split))


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(modality, "GradientMatching", lambda: GradientMatching(iterations=40))
    monkeypatch.setattr(closed_form, "ITERATIONS", 80)


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_sparse_sources_are_unmixed(noise):
    sources = (torch.randn(5, 1500) + torch.randn(1500)).relu().double()
    sources[:, -1] = 1
    mixed = torch.randn(9, 5).double() @ sources + noise * torch.randn(9, 1500)
    found = next(splits(LowRank.of(mixed, 5), gates=None, has_zeros=True)).features
    assert torch.cdist(sources, found, p=torch.inf).amin(1).max() < 1e-4 + 10 * noise


def shifted_norm():
    norm = nn.BatchNorm1d(128).eval()
    norm.weight.data.normal_()
    norm.running_mean.normal_(0, 0.2)
    return norm


RELUS = {
    "on both sides": cnn,
    "after": lambda: cnn(before=nn.Tanh),
    "before": lambda: cnn(nn.Tanh()),
    "after a frozen norm": lambda: cnn(shifted_norm(), nn.ReLU(), before=nn.Tanh),
    "before a norm of the batch": lambda: cnn(nn.LayerNorm(128), nn.ReLU()),
}


@pytest.mark.parametrize("where", RELUS)
def test_a_relu_beside_a_hidden_layer_gives_each_images_features(where):
    model = RELUS[where]()
    seen, images, _ = gradient_victim(model, 12)
    found = read(seen)
    assert found.certificate.certified.all()
    assert misses(found.split, model, seen, images).max() < 1e-3


@pytest.mark.parametrize("where", ["on both sides", "after", "before"])
def test_a_trace_of_another_example_is_not_certified(where):
    model = RELUS[where]()
    seen, images, _ = gradient_victim(model, 6)
    found = blended(seen)
    assert misses(found.split, model, seen, images)[0] > 1e-3
    assert not found.certificate.certified[0]
    assert not found.certificate.is_complete
    # Without zeros of their own, the others' features cannot be told to be right.
    assert found.certificate.certified[1:].tolist() == [where != "after"] * 5


def test_the_default_attack_rebuilds_a_batch_from_its_features(brief):
    seen, images, labels = gradient_victim(cnn(), 12)
    found = attacks.invert(seen)
    details = [found.details[key] for key in ("layer", "certified", "from_features", "verified")]
    assert (found.method, details) == ("closed-form", ["3", 12, True, False])
    assert score(found, images) > 30
    order = torch.cdist(images.flatten(1), found.inputs.flatten(1)).argmin(1)
    assert torch.equal(found.labels[order], labels)
    assert torch.equal(attacks.invert(seen).inputs, found.inputs)


def test_each_step_is_rebuilt_under_the_weights_of_its_time(brief, monkeypatch):
    met, invert = [], domain.invert_features

    def spy(model, *others):
        met.append(model[0].weight)
        return invert(model, *others)

    monkeypatch.setattr(domain, "invert_features", spy)
    model, training = cnn(), LocalTraining(batch_size=5, optimizer={"learning_rate": 0.05})
    seen, images, labels = training_victim(model, 10, training)
    found = attacks.invert(seen)
    steps = torch.cdist(found.inputs.flatten(1), images.flatten(1)).argmin(1) // 5
    assert steps.tolist() == 5 * [0] + 5 * [1]
    assert score(found, images) > 25
    assert torch.equal(met[0], model[0].weight)
    nn.functional.cross_entropy(model(seen.inputs.normalise(images[:5])), labels[:5]).backward()
    step = 0.05 * model[0].weight.grad
    assert (met[0] - step - met[1]).norm() < 0.6 * step.norm()  # Inexact images made it.


def test_features_that_changed_between_epochs_are_used_but_not_certified(brief):
    training = LocalTraining(batch_size=5, epochs=2, optimizer={"learning_rate": 0.01})
    seen, images, _ = training_victim(cnn(), 10, training)
    found = attacks.invert(seen)
    assert (found.method, found.details["certified"]) == ("closed-form", 0)
    assert gain(found, images) > 10


def test_a_sum_of_clients_is_separated():
    model = cnn()
    seen, images, _ = zip(*(gradient_victim(model, size) for size in (4, 7)), strict=True)
    total = Observation.from_sum(seen)
    assert misses(read(total).split, model, total, torch.cat(images)).max() < 1e-3


def test_noise_far_above_rounding_does_not_hide_the_batch(brief):
    noise = Channel(defences=[{"name": "noise", "std": 3e-4}])
    seen, images, _ = gradient_victim(cnn(), 10, channel=noise)
    assert LowRank.of(read(seen).layer.gradient, 10).residual > 0.1
    found = attacks.invert(seen)
    assert found.details["certified"] == 0
    assert gain(found, images) > 6


def test_matching_goes_on_from_a_small_batchs_features(brief):
    seen, images, _ = gradient_victim(cnn(), 2)
    found = attacks.invert(seen)
    assert (found.method, found.details["head_solved"]) == ("matching", True)
    for method in ("closed-form", {"name": "matching", "iterations": 40}):
        assert score(found, images) > score(attacks.invert(seen, method=method), images)


def test_subtracting_the_certified_leaves_the_gradient_of_the_rest(brief):
    model = cnn()
    seen, images, labels = gradient_victim(model, 6)
    found = reading._in_training_order(seen, blended(seen))
    solved = closed_form.rebuilt(seen, found, Budget(None))
    rest = without_certified(seen, found, solved)
    last = torch.cdist(solved.inputs[-1:].flatten(1), images.flatten(1)).argmin(1)
    nn.functional.cross_entropy(model(seen.inputs.normalise(images[last])), labels[last]).backward()
    expected = {name: w.grad for name, w in model.named_parameters() if not name.startswith("0.")}
    torch.testing.assert_close(rest.update, expected, atol=1e-4, rtol=1e-3)
    assert rest.inputs.count == 1
    # Wrong labels leave more than one example's gradient behind.
    assert without_certified(seen, found, replace(solved, labels=(solved.labels + 1) % 4)) is None


def test_what_the_search_leaves_is_attacked_on_its_own(brief, monkeypatch):
    seen, images, _ = gradient_victim(cnn(), 10)
    partial, whole = reading._in_training_order(seen, blended(seen, share=1.0)), ClosedForm.read
    monkeypatch.setattr(
        ClosedForm, "read", lambda self, one, *a: partial if one is seen else whole(self, one, *a)
    )
    found = attacks.invert(seen)
    assert "rest" in found.details
    assert score(found, images) > score(attacks.invert(seen, method="closed-form"), images)


def test_a_search_without_progress_ends_early():
    seen = gradient_victim(
        nn.Sequential(*cnn()[:3], nn.Linear(512, 24), nn.ReLU(), nn.Linear(24, 4)), 20
    )[0]
    seen.model[1] = nn.Tanh()  # The attacker's model is not the client's, so no split fits it.
    found = read(seen)
    assert found.rounds < 20
    assert not found.certificate.certified.any()


def test_a_round_is_cut_short_when_time_is_up():
    layer, calls = read(gradient_victim(cnn(), 4)[0]).layer, count()
    guesses = splits(LowRank.of(layer.gradient, 4), None, True, lambda: next(calls) >= 5)
    assert len(list(islice(guesses, 2))) == 2
    assert next(calls) == 7
