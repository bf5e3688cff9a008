"""Each published defence against its paper's formula."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot, softplus

import harness
from harness import DEFENCES, InputError, LocalTraining, TableExamples, TableInput
from harness.core.randomness import torch_stream
from harness.training.local import one_gradient

ONE_STEP = {"optimizer": {"optimizer": "simple", "learning_rate": 1.0}, "batch_size": None}


def table(count=4, features=6, labels=None):
    labels = torch.arange(count) % 3 if labels is None else labels
    return TableExamples(torch.randn(count, features), labels, TableInput(features))


def mlp(features=6, hidden=10, outputs=3):
    return nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def update_of(model, examples, defence, loss_fn=cross_entropy, **training):
    trained = copy.deepcopy(model)
    LocalTraining(**ONE_STEP | training).run(
        trained, examples, loss_fn=loss_fn, defences=[defence], secret=torch_stream(0, "test")
    )
    return {n: (w - trained.get_parameter(n)).detach() for n, w in model.named_parameters()}


def gradient_of(loss, model):
    weights = dict(model.named_parameters())
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def test_pruning_zeroes_each_tensors_entries_below_its_percentile():
    update = {"large": torch.randn(10, 10), "small": 1e-3 * torch.randn(100), "one": torch.ones(())}
    pruned = DEFENCES.build("prune", sparsity=0.29).apply(update, torch.Generator())
    for name, tensor in update.items():
        is_kept = tensor.abs() >= np.percentile(tensor.abs(), 29)
        torch.testing.assert_close(pruned[name], tensor * is_kept)


def soteria_scores(model, rows):
    jacobian = torch.autograd.functional.jacobian(model[:2], rows)
    return model[:2](rows).norm(dim=0) / jacobian.square().sum((0, 2, 3)).sqrt()


@pytest.mark.parametrize("count", [1, 4])
def test_soteria_takes_the_weights_gradient_with_the_pruned_representation(count):
    model, examples = mlp(features=20), table(count, 20)
    expected = gradient_of(cross_entropy(model(examples.rows), examples.labels), model)
    expected["2.weight"][:, soteria_scores(model, examples.rows).topk(3).indices] = 0
    defence = DEFENCES.build("soteria", sparsity=0.3, layer=2, probes=None)
    torch.testing.assert_close(update_of(model, examples, defence), expected)


def test_soterias_probes_prune_nearly_the_same_entries():
    model, examples = mlp(100, 400), table(1, 100)
    update = update_of(model, examples, DEFENCES.build("soteria", sparsity=0.5, layer=2))
    is_pruned = ~update["2.weight"].any(0)
    assert is_pruned.sum() == 200
    assert is_pruned[soteria_scores(model, examples.rows).topk(200).indices].float().mean() > 0.9


class DefinedBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(10, 3), nn.Linear(6, 10)

    def forward(self, rows):
        return self.head(self.body(rows).tanh())


def test_the_default_layers_go_by_the_order_of_the_calls():
    update = update_of(DefinedBackwards(), table(), DEFENCES.build("soteria", sparsity=0.5))
    assert (update["body.weight"].any(0).sum(), update["head.weight"].all()) == (3, True)
    model = DEFENCES.build("precode").defend_model(DefinedBackwards(), TableInput(6))
    assert "head.bottleneck.encoder.weight" in model.state_dict()


SOFT = {
    "classification": (3, torch.arange(8) % 3, lambda y: one_hot(y).float(), cross_entropy),
    "binary": (
        1,
        torch.arange(8) % 2,
        lambda y: y[:, None].float(),
        binary_cross_entropy_with_logits,
    ),
    "multilabel": (3, torch.eye(8, 3), lambda y: y, binary_cross_entropy_with_logits),
    "regression": (1, torch.arange(8.0), lambda y: y[:, None], nn.MSELoss()),
}


@pytest.mark.parametrize("task", SOFT)
@pytest.mark.parametrize("rule", ["plain", {"name": "dp-sgd", "clip": 1e6, "noise_multiplier": 0}])
def test_mixup_follows_the_gradient_of_blended_examples_and_soft_targets(task, rule):
    outputs, labels, softened, loss_fn = SOFT[task]
    model, examples, mixup = mlp(outputs=outputs), table(8, labels=labels), DEFENCES.build("mixup")
    draws = torch_stream(0, "test")
    if rule != "plain":
        torch.rand(8, generator=draws)  # The Poisson sample, which takes all.
    mixing, _ = mixup.defend_batch(torch.eye(8), labels, draws)
    assert 0.01 < mixing.diagonal().min() < 0.99
    loss = loss_fn(model(mixing @ examples.rows), mixing @ softened(labels))
    update = update_of(model, examples, mixup, harness.TASKS.build(task), rule=rule)
    torch.testing.assert_close(update, gradient_of(loss, model))


def test_mixups_weight_has_the_beta_distribution():
    mixup, draws = DEFENCES.build("mixup", alpha=0.4), torch_stream(0, "test")
    weights = [
        mixup.defend_batch(torch.eye(2), torch.arange(2), draws)[1].weight for _ in range(500)
    ]
    assert stats.kstest(weights, stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def precode_loss(weights, rows, labels, noise, beta=0.1):
    def dense(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    mean, spread = dense("2.bottleneck.encoder", dense("0", rows).tanh()).chunk(2, 1)
    code = Normal(mean, softplus(spread))
    logits = dense("2.layer", dense("2.bottleneck.decoder", mean + code.stddev * noise))
    bits = kl_divergence(code, Normal(0.0, 1.0)).sum(1).mean() / math.log(2)
    return cross_entropy(logits, labels) + beta * bits


@pytest.fixture
def precode():
    defence = DEFENCES.build("precode", size=5, beta=0.1)
    return defence, defence.defend_model(mlp(), TableInput(6)), table()


def test_precode_samples_its_code_and_pays_the_kl_in_a_run_and_a_replay(precode):
    defence, model, examples = precode
    weights = dict(model.named_parameters())
    torch.manual_seed(1)
    loss = precode_loss(weights, *examples.batch(), torch.randn(4, 5))
    expected = gradient_of(loss, model)
    for update in (
        lambda: update_of(model, examples, defence),
        lambda: LocalTraining(**ONE_STEP).replay(model, examples, defences=[defence]),
        lambda: one_gradient(model, weights, examples, cross_entropy, [defence]),
    ):
        torch.manual_seed(1)
        torch.testing.assert_close(update(), expected)


def test_the_kl_reaches_mamls_second_order_gradient(precode):
    defence, model, examples = precode
    weights, (support, query) = dict(model.named_parameters()), (slice(2), slice(2, 4))
    inner = torch.autograd.grad(
        precode_loss(weights, *examples.batch(support), 0),
        list(weights.values()),
        create_graph=True,
    )
    adapted = {name: w - 0.5 * g for (name, w), g in zip(weights.items(), inner, strict=True)}
    expected = gradient_of(precode_loss(adapted, *examples.batch(query), 0), model)
    rule = {"name": "per-fedavg", "inner_lr": 0.5}
    torch.testing.assert_close(update_of(model.eval(), examples, defence, rule=rule), expected)


def test_dp_sgd_clips_each_examples_kl_with_its_loss():
    defence, examples = DEFENCES.build("precode", size=64, beta=0.1), table()
    model = defence.defend_model(mlp(hidden=64), TableInput(6)).eval()
    weights = dict(model.named_parameters())
    expected = dict.fromkeys(weights, 0)
    for at in range(4):
        own = gradient_of(precode_loss(weights, *examples.batch([at]), 0), model)
        norm = torch.cat([t.flatten() for t in own.values()]).norm()
        expected = {name: expected[name] + 0.5 * t / norm / 4 for name, t in own.items()}
    rule = {"name": "dp-sgd", "clip": 0.5, "noise_multiplier": 0}
    torch.testing.assert_close(update_of(model, examples, defence, rule=rule), expected)


def test_precode_is_never_silently_absent():
    with pytest.raises(InputError, match="this model lacks it"):
        update_of(mlp(), table(), DEFENCES.build("precode"))


@pytest.mark.parametrize(
    ("layer", "cause"), [("3", r"no nn.Linear called '3'"), ("0", "trains its own weight")]
)
def test_soteria_refuses_a_layer_that_it_cannot_defend(layer, cause):
    model = mlp()
    model[0].requires_grad_(False)
    with pytest.raises(InputError, match=cause):
        update_of(model, table(), DEFENCES.build("soteria", layer=layer))
