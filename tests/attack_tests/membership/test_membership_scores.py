"""`attacks.membership` on clients that trained for an epoch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

import attacks
import harness
from attacks.membership_inference.attack import answer
from attacks.membership_inference.defended import within_steps
from harness import Channel, ImageInput, InputError, LocalTraining, Observation, TableInput

MEMBERS, ASKED, ALL = 60, 200, 500
IS_MEMBER = torch.arange(ASKED) < MEMBERS
IMAGES = ImageInput((2, 8, 8), mean=0.4, std=0.2)


def training(**optimizer):
    return LocalTraining(batch_size=20, optimizer={"learning_rate": 0.01} | optimizer)


def mlp(outputs=4):
    return nn.Sequential(nn.Linear(60, 64), nn.ReLU(), nn.Linear(64, outputs))


def rows(count=ALL):
    """Correlated, as real features are."""
    values = torch.randn(count, 60) / 4 + torch.randn(count, 3) @ torch.randn(3, 60)
    return harness.TableExamples(values, torch.randint(4, (count,)), TableInput(60))


def observed(model, examples, steps=None, loss_fn=F.cross_entropy, **channel):
    steps, after = steps or training(), copy.deepcopy(model)
    steps.run(after, examples, loss_fn=loss_fn, defences=channel.get("defences", ()))
    known = {"loss_fn": loss_fn, "channel": Channel(**channel)}
    return Observation.from_weights(model, after, examples.description(), steps, **known)


def pairs(examples):
    truth = examples.truth()
    return [
        (truth["inputs"][cut], truth["labels"][cut]) for cut in (slice(ASKED), slice(ASKED, None))
    ]


def auc(model, examples, **settings):
    seen = observed(model, examples.subset(slice(MEMBERS)), **settings)
    return roc_auc_score(IS_MEMBER, attacks.membership(seen, *pairs(examples)))


class Flip(harness.Defence):
    """A public pattern of signs."""

    def apply(self, update, generator):
        fixed = torch.Generator().manual_seed(1)
        return {n: t * torch.randn(t.shape, generator=fixed).sign() for n, t in update.items()}


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({}, 0.97),
        ({"compressor": "sign"}, 0.7),
        ({"compressor": {"name": "topk", "ratio": 0.3}}, 0.65),
        ({"steps": training(weight_decay=5.0)}, 0.97),
        ({"steps": training(optimizer="adamw", learning_rate=1e-3)}, 0.65),
        ({"defences": [Flip()]}, 0.97),
    ],
)
def test_rows_are_found_through_optimizers_and_channels(settings, least):
    assert auc(mlp(), rows(), **settings) > least


class FlipEachStep(harness.Defence):
    def defend_gradient(self, gradient, step):
        return Flip().apply(gradient, step.generator)


class Recode(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs.flip(0, 1), (targets.flip(0) + 1) % 4


@pytest.mark.parametrize("defence", [FlipEachStep(), Recode()], ids=["gradient", "batch"])
def test_a_public_map_within_the_steps_hides_no_member(defence):
    model, examples = mlp(), rows()
    seen = observed(model, examples.subset(slice(MEMBERS)), defences=[defence])
    assert roc_auc_score(IS_MEMBER, attacks.membership(seen, *pairs(examples))) > 0.97
    assert "does not replay" in within_steps(seen)[0]


def weighted(outputs, targets):
    return F.cross_entropy(outputs, targets, weight=torch.tensor([1.0, 2, 3, 4]))


@pytest.mark.parametrize(
    ("loss_fn", "targets"),
    [
        (harness.TASKS.build("regression"), lambda: torch.randn(ALL, 4)),
        (harness.TASKS.build("multilabel"), lambda: torch.rand(ALL, 4).round()),
        (weighted, lambda: torch.randint(4, (ALL,))),
    ],
)
def test_any_loss(loss_fn, targets):
    examples = harness.TableExamples(rows().rows, targets(), TableInput(60))
    assert auc(mlp(), examples, loss_fn=loss_fn) > 0.95


@pytest.mark.parametrize(
    "norm",
    [nn.Identity, nn.BatchNorm2d, lambda width: nn.BatchNorm2d(width, track_running_stats=False)],
)
def test_convolutions_alone_find_images_and_the_observation_is_left_as_it_was(norm):
    model = nn.Sequential(nn.Conv2d(2, 16, 3), norm(16), nn.ReLU(), nn.Conv2d(16, 32, 3), norm(32))
    model.extend([nn.ReLU(), nn.Flatten(), nn.Linear(512, 4).requires_grad_(False)])
    examples = harness.ImageExamples(torch.rand(ALL, 2, 8, 8), torch.randint(4, (ALL,)), IMAGES)
    seen = observed(model, examples.subset(slice(MEMBERS)))
    before = copy.deepcopy(seen.model.state_dict())
    assert roc_auc_score(IS_MEMBER, attacks.membership(seen, *pairs(examples))) > 0.95
    torch.testing.assert_close(seen.model.state_dict(), before)
    assert seen.model.training


def test_a_sum_of_clients():
    model, examples = mlp(), rows()
    sent = [observed(model, examples.subset(slice(at, at + 20))) for at in (0, 20, 40)]
    scores = attacks.membership(Observation.from_sum(sent), *pairs(examples))
    assert roc_auc_score(IS_MEMBER, scores) > 0.97


def test_with_no_members_it_is_chance():
    examples = rows(2400)
    seen = observed(mlp(), examples.subset(slice(2000, 2060)))
    scores = attacks.membership(
        seen, examples.batch(slice(2000)), examples.batch(slice(2060, None))
    )
    assert roc_auc_score(torch.arange(2000) % 2, scores) == pytest.approx(0.5, abs=0.04)


def gradient_of(model, examples, scale=1.0):
    inputs, labels = examples.batch(slice(MEMBERS))
    weights = dict(model.named_parameters())
    parts = torch.autograd.grad(F.cross_entropy(model(inputs), labels), list(weights.values()))
    gradient = {name: scale * part for name, part in zip(weights, parts, strict=True)}
    return Observation.from_gradient(model, gradient, examples.inputs.with_count(MEMBERS))


def test_a_score_depends_on_neither_the_scale_nor_the_other_candidates():
    model, examples = mlp(), rows()
    (inputs, labels), public = pairs(examples)
    scores = attacks.membership(gradient_of(model, examples), (inputs, labels), public)
    for scale in (1e-20, 1e20):
        seen = gradient_of(model, examples, scale)
        found = attacks.membership(seen, (inputs[7:10].numpy(), labels[7:10].tolist()), public)
        torch.testing.assert_close(found, scores[7:10], atol=0.02, rtol=0)
    assert not attacks.membership(gradient_of(model, examples, 0), (inputs, labels), public).any()
    assert attacks.membership(seen, (inputs[:0], labels[:0]), public).shape == (0,)


def test_a_layer_too_wide_for_its_matrix_of_moments():
    width = 100_000  # That matrix would take 40 GB.
    examples = harness.TableExamples(
        torch.randn(100, width), torch.arange(100) % 2, TableInput(width)
    )
    seen = gradient_of(nn.Linear(width, 2), examples)
    scores = attacks.membership(seen, examples.batch(slice(80)), examples.batch(slice(80, None)))
    assert roc_auc_score(IS_MEMBER[:80], scores) > 0.95


def test_nodes_far_outnumber_the_units_and_are_still_found():
    words = (torch.rand(ALL, 300) < 0.04).float()
    labels, edges = torch.randint(4, (ALL,)), torch.randint(MEMBERS, (2, 100))
    graph = harness.GraphExamples.of(words[:MEMBERS], edges, labels[:MEMBERS])
    model = harness.GAT(300, 4, hidden=4, heads=4)
    steps = LocalTraining(batch_size=None, optimizer={"learning_rate": 1.0, "weight_decay": 0.01})
    asked, public = (words[:ASKED], labels[:ASKED]), (words[ASKED:], labels[ASKED:])
    seen = observed(model, graph, steps)
    found = roc_auc_score(IS_MEMBER, attacks.membership(seen, asked, public))
    assert found > max(0.9, roc_auc_score(IS_MEMBER, attacks.node_membership(seen, asked[0])))


def test_neighbours_are_known_by_the_errors_that_they_share():
    words, labels = (torch.rand(ALL, 300) < 0.04).float(), torch.randint(4, (ALL,))
    adjacency = torch.eye(MEMBERS).roll(1, 0) + torch.eye(MEMBERS).roll(-1, 0)
    errors = (adjacency + torch.eye(MEMBERS)) @ torch.randn(MEMBERS, 64)
    gradient = {"conv1.lin.weight": errors.T @ words[:MEMBERS]}
    seen = Observation.from_gradient(harness.GAT(300, 4), gradient, harness.GraphInput(300))
    asked, public = (words[:ASKED], labels[:ASKED]), (words[ASKED:], labels[ASKED:])
    pairs = tuple(torch.triu_indices(MEMBERS, MEMBERS, 1))
    assert roc_auc_score(adjacency[pairs], answer(seen, asked, public, True).links[pairs]) > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: x, "must be a pair"),
        (lambda x, y: (x[:, :1], y), r"shape \(count, 2, 8, 8\)"),
        (lambda x, y: (x * 255, y), r"pixels in \[0, 1\]"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x, y[:-1]), "6 inputs and 5 targets"),
        (lambda x, y: (x, y + 9), "loss refuses these targets"),
        (lambda x, y: (x, None), "must be a tensor"),
    ],
)
def test_bad_examples_are_refused(change, message):
    good = torch.rand(6, 2, 8, 8), torch.randint(4, (6,))
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 4))
    seen = observed(model, harness.ImageExamples(*good, IMAGES))
    for arguments in ((change(*good), good), (good, change(*good))):
        with pytest.raises(InputError, match=message):
            attacks.membership(seen, *arguments)
    with pytest.raises(InputError, match="at least 2 examples"):
        attacks.membership(seen, good, (good[0][:1], good[1][:1]))


def test_an_update_with_no_such_layer_is_not_applicable():
    model = nn.Sequential(nn.LayerNorm(60), nn.Linear(60, 4).requires_grad_(False))
    with pytest.raises(attacks.NotApplicableError, match="dense and convolutional"):
        auc(model, rows())
