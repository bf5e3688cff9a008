"""Per-FedAvg under DP-SGD, against explicit Hessians and against Opacus's accountant."""

import copy

import pytest
import torch
from federations import tiny, weights_of
from opacus.accountants import PRVAccountant
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector as flat

import scenarios
from harness import ImageInput, LocalTraining, Observation
from harness.modalities.images.examples import ImageExamples

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:opacus", "ignore::RuntimeWarning:opacus"
)
COUNT, ALPHA = 12, 0.5


@pytest.fixture
def client():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)).double()
    images, labels = torch.rand(COUNT, 1, 2, 2, dtype=torch.float64), torch.arange(COUNT) % 3
    return model, ImageExamples(images, labels, ImageInput((1, 2, 2)))


def training(batch_size, **rule):
    rule = {"name": "dp-per-fedavg", "inner_lr": ALPHA, **rule}
    return LocalTraining(optimizer={"learning_rate": 1}, batch_size=batch_size, rule=rule)


def transcribed(model, examples, batch, clip, noise, steps, first_order, generator):
    inputs, labels = examples.batch()

    def loss_of(i):
        x, y = inputs[i].flatten(), labels[i]
        return lambda w: cross_entropy(w[:12].view(3, 4) @ x + w[12:], y)

    def private(of):
        taken = (torch.rand(COUNT, generator=generator) < batch / COUNT).nonzero()[:, 0]
        total = sum(one * min(1, clip / one.norm()) for one in map(of, taken))
        draws = [torch.randn(shape, generator=generator).flatten() for shape in [(3, 4), (3,)]]
        return (total + noise * clip * torch.cat(draws).double()) / batch

    def gradient_at(w):
        return private(lambda i: torch.func.grad(loss_of(i))(w))

    def product_at(w, v):
        return private(lambda i: torch.autograd.functional.hessian(loss_of(i), w) @ v)

    w = flat(model.parameters()).detach()
    for _ in range(COUNT // batch):
        path = [w]
        for _ in range(steps):
            path.append(path[-1] - ALPHA * gradient_at(path[-1]))
        v = gradient_at(path.pop())
        while path and not first_order:
            v = v - ALPHA * product_at(path.pop(), v)
        w = w - v
    return w


@pytest.mark.parametrize(("steps", "first_order"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize(("batch", "clip"), [(1, 0.1), (4, 1.0)])
def test_each_use_of_the_examples_is_sampled_clipped_and_noised(
    client, steps, first_order, batch, clip
):
    model, examples = client
    secret = torch.Generator().manual_seed(1)
    expected = transcribed(model, examples, batch, clip, 2, steps, first_order, secret)
    settings = {"inner_steps": steps, "first_order": first_order, "clip": clip}
    local = training(batch, noise_multiplier=2, **settings)
    local.run(model, examples, secret=secret.manual_seed(1))
    torch.testing.assert_close(flat(model.parameters()), expected)


def test_a_replay_is_the_noiseless_client_and_is_differentiable(client):
    model, examples = client
    local, after = training(None, noise_multiplier=0, clip=0.3), copy.deepcopy(model)
    local.run(after, examples)

    def replay(images):
        guess = ImageExamples(images, examples.labels, examples.inputs)
        return flat(local.replay(model, guess).values())

    update = flat(model.parameters()) - flat(after.parameters())
    torch.testing.assert_close(replay(examples.images), update)
    assert torch.autograd.gradcheck(replay, examples.images.requires_grad_())


@pytest.mark.parametrize(
    ("settings", "uses", "noise"),
    [({}, 3, {"noise_multiplier": 2}), ({"first_order": True}, 2, {"epsilon": 3})],
)
def test_epsilon_counts_every_use_and_a_resume_is_exact(settings, uses, noise, tmp_path):
    config = tiny(
        strategy={"name": "per-fedavg", **settings},
        training={"batch_size": 10, "rule": {"name": "dp-sgd", **noise}},
        partition=[list(range(50)), list(range(50, 100))],
        clients=2,
        max_examples=None,
        capture={"rounds": [1]},
    )
    run = scenarios.federate(config, tmp_path / "a")
    last, accountant = run.rounds()[-1], PRVAccountant()
    # 40 examples are not held out, so each of the two rounds has four steps.
    accountant.history = [(last["noise_multiplier"], 10 / 40, 2 * 4 * uses)]
    assert last["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)
    assert last["epsilon"] <= noise.get("epsilon", last["epsilon"])
    assert not last["failures"]
    rule = Observation.load(run.observations()[0]).training.rule
    assert (rule.passes, rule.noise_multiplier) == (uses, last["noise_multiplier"])

    scenarios.federate(config, tmp_path / "b", callback=lambda row: True)
    resumed = scenarios.federate(config, tmp_path / "b", resume=True)
    torch.testing.assert_close(weights_of(resumed), weights_of(run), rtol=0, atol=0)
