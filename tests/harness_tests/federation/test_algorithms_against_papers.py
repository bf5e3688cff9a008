"""Each client algorithm against its paper's pseudocode, on some of six clients of unequal size."""

import copy

import pytest
import torch
from federations import weights_of
from torch.nn.functional import cross_entropy

import scenarios
from harness import FederationConfig
from harness.federation.federation import Federation

pytestmark = pytest.mark.filterwarnings("ignore:Clients keep some weights")
RATE, DECAY, BATCH, EPOCHS, CLIENTS = 0.05, 0.9, 64, 2, 6


def both(folder, strategy, optimizer=None, training=None, **settings):
    """A run, and what its transcription needs: the first model, and each round's batches."""
    optimizer = {"learning_rate": RATE} | (optimizer or {})
    config = FederationConfig(
        **{"model": {"name": "mlp", "widths": [8]}, "rounds": 4} | settings,
        strategy=strategy,
        partition={"name": "dirichlet", "alpha": 0.3},
        clients=CLIENTS,
        clients_per_round=3,
        rate_decay=DECAY,
        training={"batch_size": BATCH, "epochs": EPOCHS, "optimizer": optimizer} | (training or {}),
    )
    federation = Federation(config)
    assert len({federation.training_count(i) // BATCH for i in range(CLIENTS)}) > 1
    return scenarios.federate(config, folder), federation


def rounds(federation):
    for t in range(1, federation.config.rounds + 1):
        data = {i: federation.draw(i, t).batch() for i in federation.participation.present(t)}
        sizes = {i: len(labels) for i, (_, labels) in data.items()}
        batches = {
            i: EPOCHS * list(zip(inputs.split(BATCH), labels.split(BATCH), strict=True))
            for i, (inputs, labels) in data.items()
        }
        yield (
            RATE * DECAY ** (t - 1),
            batches,
            {i: n / sum(sizes.values()) for i, n in sizes.items()},
        )


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def at(model, vector):
    torch.nn.utils.vector_to_parameters(vector.clone(), model.parameters())
    return model


def gradient(model, vector, batch):
    loss = cross_entropy(at(model, vector)(batch[0]), batch[1])
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())])


def assert_weights(run, expected):
    found = weights_of(run)
    torch.testing.assert_close({n: found[n] for n in expected}, expected, atol=1e-5, rtol=1e-4)


def assert_mean_loss(run, key, federation, models):
    held_out = {i: federation.split(i)[1].batch() for i in range(CLIENTS)}
    losses = [cross_entropy(models[i].eval()(x), y).item() for i, (x, y) in held_out.items()]
    assert run.rounds()[-1][key] == pytest.approx(sum(losses) / CLIENTS, rel=1e-4)


def test_scaffold(tmp_path):
    run, federation = both(tmp_path, {"name": "scaffold", "server_learning_rate": 0.8})
    model = federation.new_model()
    x = flat(model)
    c, c_i = 0 * x, [0 * x] * CLIENTS
    for eta, sampled, _ in rounds(federation):
        delta_y, delta_c = [], []
        for i, batches in sampled.items():
            y = x
            for batch in batches:
                y = y - eta * (gradient(model, y, batch) - c_i[i] + c)
            c_plus = c_i[i] - c + (x - y) / (len(batches) * eta)
            delta_y.append(y - x)
            delta_c.append(c_plus - c_i[i])
            c_i[i] = c_plus
        x = x + 0.8 * sum(delta_y) / len(sampled)
        c = c + len(sampled) / CLIENTS * sum(delta_c) / len(sampled)
    assert_weights(run, at(model, x).state_dict())


@pytest.mark.parametrize("engine", ["sequential", "vectorised"])
@pytest.mark.parametrize(("rho", "mu"), [(0, 0), (0.6, 0), (0, 2.0), (0.6, 2.0)])
def test_fednova(tmp_path, rho, mu, engine):
    run, federation = both(
        tmp_path, "fednova", {"sgd_momentum": rho}, {"proximal_mu": mu}, engine=engine
    )
    model = federation.new_model()
    x = flat(model)
    for eta, sampled, p in rounds(federation):
        d, tau_eff = 0, 0
        for i, batches in sampled.items():
            tau, y, velocity, gradients = len(batches), x, 0, []
            a, a_velocity = torch.zeros(tau), 0
            for k, batch in enumerate(batches):
                gradients.append(gradient(model, y, batch))
                velocity = rho * velocity + gradients[-1] + mu * (y - x)
                y = y - eta * velocity
                a_velocity = rho * a_velocity + torch.eye(tau)[k] - eta * mu * a
                a = a + a_velocity
            if rho and not mu:
                assert a.sum() == pytest.approx(
                    (tau - rho * (1 - rho**tau) / (1 - rho)) / (1 - rho)
                )
            if mu and not rho:
                assert a.sum() == pytest.approx((1 - (1 - eta * mu) ** tau) / (eta * mu))
            d = d + p[i] * a @ torch.stack(gradients) / a.sum()
            tau_eff += p[i] * (tau if mu else a.sum())
        x = x - tau_eff * eta * d
    assert_weights(run, at(model, x).state_dict())


def test_ditto(tmp_path):
    strategy = {"name": "ditto", "personal_lambda": 0.5, "personal_epochs": 1}
    run, federation = both(tmp_path, strategy, rounds=6)
    model = federation.new_model()
    w, v = flat(model), {}
    for eta, sampled, p in rounds(federation):
        new = 0
        for k, batches in sampled.items():
            w_k = w
            for batch in batches:
                w_k = w_k - eta * gradient(model, w_k, batch)
            new = new + p[k] * w_k
            v.setdefault(k, w)
            for batch in batches[: len(batches) // EPOCHS]:
                v[k] = v[k] - eta * (gradient(model, v[k], batch) + 0.5 * (v[k] - w))
        w = new
    assert_weights(run, at(model, w).state_dict())
    personal = {k: at(copy.deepcopy(model), own) for k, own in v.items()}
    assert_mean_loss(run, "personal_loss", federation, personal)
    assert_mean_loss(run, "unadapted_loss", federation, [model] * CLIENTS)


def assert_shares_all_but(run, federation, is_local, by_examples):
    models = [federation.new_model() for _ in range(CLIENTS)]
    shared = [name for name in models[0].state_dict() if not is_local(name)]
    for eta, sampled, p in rounds(federation):
        for j, batches in sampled.items():
            optimizer = torch.optim.SGD(models[j].parameters(), eta)
            for inputs, labels in batches:
                optimizer.zero_grad()
                cross_entropy(models[j](inputs), labels).backward()
                optimizer.step()
        gamma = p if by_examples else dict.fromkeys(p, 1 / len(p))
        mean = {n: sum(gamma[j] * models[j].state_dict()[n] for j in sampled) for n in shared}
        for model in models:
            model.load_state_dict(mean, strict=False)
    assert_weights(run, mean)
    assert_mean_loss(run, "unadapted_loss", federation, models)


@pytest.mark.parametrize(("layers", "kept"), [(1, "5"), (2, "35"), (["1"], "1")])
def test_fedper(tmp_path, layers, kept):
    strategy = {"name": "fedper", "personal_layers": layers}
    run, federation = both(tmp_path, strategy, model={"name": "mlp", "widths": [8, 8]})
    assert_shares_all_but(run, federation, lambda name: name[0] in kept, by_examples=True)


def with_batch_norm():
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 10))


def test_fedbn(tmp_path):
    run, federation = both(tmp_path, "fedbn", model=with_batch_norm, rounds=6)
    assert_shares_all_but(run, federation, lambda name: name[0] == "1", by_examples=False)
