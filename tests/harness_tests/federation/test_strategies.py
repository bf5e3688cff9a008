"""Each strategy against arithmetic on the messages that really arrived."""

import pytest
import torch
from federations import WITH_BATCH_NORM, tiny, trained, weights_of
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import meta
import scenarios
from harness import InputError, Observation
from harness.federation.federation import Federation
from harness.federation.strategies import STRATEGIES


def one_round(folder, **settings):
    """The starting weights, every client's update and the new weights, all flattened."""
    config = tiny(clients=5, rounds=1, capture={"rounds": [1], "count": 5}, **settings)
    run = scenarios.federate(config, folder)
    seen = [Observation.load(file) for file in run.observations()]

    def flat(tensors):
        return torch.cat([tensors[name].detach().flatten() for name in seen[0].update])

    updates = torch.stack([flat(observation.update) for observation in seen])
    return flat(seen[0].model.state_dict()), updates, flat(weights_of(run))


def krum(updates):
    scores = torch.cdist(updates, updates).square().sort().values[:, 1:3].sum(1)
    return updates[scores.argmin()]


STEPS = {
    "fedavg": ({}, lambda u: u.mean(0)),
    "fedprox": ({}, lambda u: u.mean(0)),
    "fedavgm": ({"server_learning_rate": 2}, lambda u: 2 * u.mean(0)),
    "reptile": ({"step_size": 0.3}, lambda u: 0.3 * u.mean(0)),
    "fedmedian": ({}, lambda u: u.median(0).values),
    "fedtrimmedavg": ({}, lambda u: u.sort(0).values[1:-1].mean(0)),
    "krum": ({"num_malicious_nodes": 1}, krum),
    "fedadagrad": ({}, lambda u: 0.01 * u.mean(0) / (u.mean(0).abs() + 1e-3)),
    "fedyogi": ({}, lambda u: 0.01 * 0.1 * u.mean(0) / (0.1 * u.mean(0).abs() + 1e-3)),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_round_follows_the_strategys_rule(name, tmp_path):
    settings, step = STEPS[name]
    compressor = {"name": "quantize", "bits": 6}
    start, updates, new = one_round(
        tmp_path, strategy={"name": name, **settings}, compressor=compressor
    )
    torch.testing.assert_close(new, start - step(updates), atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", list(STRATEGIES))
def test_batch_norm_survives_every_strategy(name, tmp_path):
    state = trained(tmp_path, strategy=name, model=WITH_BATCH_NORM)
    counter = state["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape) == (torch.int64, ())
    assert counter >= 2
    assert state["0.weight"].dtype == torch.float32
    assert (state["1.running_var"] > 0).all()
    assert state["1.running_mean"].any()


def test_fedavg_weights_clients_by_their_examples(tmp_path):
    settings = {"partition": "dirichlet", "max_examples": None, "training": {"batch_size": None}}
    start, updates, new = one_round(tmp_path, **settings)
    sizes = load_file(tmp_path / "partition.safetensors")["sizes"]
    assert len(sizes.unique()) > 1
    torch.testing.assert_close(new, start - (sizes / sizes.sum()) @ updates, atol=1e-6, rtol=0)


def test_a_strategy_object_is_used_and_left_as_it_was(tmp_path):
    settings = {"training": {"batch_size": 2}}
    named = trained(tmp_path / "a", strategy={"name": "fedprox", "proximal_mu": 1}, **settings)
    given = trained(tmp_path / "b", strategy=flower.FedProx(proximal_mu=1), **settings)
    plain = trained(tmp_path / "c", **settings)
    torch.testing.assert_close(given, named, rtol=0, atol=0)
    assert not torch.equal(given["0.weight"], plain["0.weight"])

    adam = flower.FedAdam(fraction_train=0.5)
    runs = [trained(tmp_path / name, strategy=adam) for name in "de"]
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert adam.m_t is None
    with pytest.raises(InputError, match="wait for ever"):
        trained(tmp_path / "f", strategy=flower.FedAvg(min_available_nodes=9))


@pytest.mark.parametrize("first_order", [False, True])
def test_a_per_fedavg_client_sends_the_maml_gradient(first_order, tmp_path):
    strategy = {"name": "per-fedavg", "inner_lr": 0.5, "first_order": first_order}
    config = tiny(rounds=1, strategy=strategy, capture={"rounds": [1]})
    (file,) = scenarios.federate(config, tmp_path).observations()
    seen, truth = Observation.load(file), load_file(tmp_path / "truth" / file.name)
    x, y = seen.inputs.normalise(truth["inputs"]), truth["labels"]

    start = dict(seen.model.named_parameters())
    inner = torch.autograd.grad(
        cross_entropy(seen.model(x[:4]), y[:4]), list(start.values()), create_graph=not first_order
    )
    fast = {name: start[name] - 0.5 * grad for name, grad in zip(start, inner, strict=True)}
    cross_entropy(torch.func.functional_call(seen.model, fast, x[4:]), y[4:]).backward()
    expected = {name: 0.1 * weight.grad for name, weight in start.items()}
    torch.testing.assert_close(seen.update, expected, atol=1e-6, rtol=1e-4)


def test_personal_accuracy_is_of_held_out_examples_after_adapting(tmp_path):
    config = tiny(partition="shards", personalisation={"steps": 3, "learning_rate": 0.2})
    run = scenarios.federate(config, tmp_path)
    federation = Federation(config)
    model = federation.new_model()
    model.load_state_dict(weights_of(run))
    scores = []
    for client in range(4):
        own, held_out = federation.split(client)
        assert len(held_out) == pytest.approx(0.2 * len(federation.shards[client]), abs=1)
        used = federation.draw(client, 1).images.flatten(1)
        assert torch.cdist(used, held_out.images.flatten(1)).min() > 0.01
        maml = meta.MAML(model, cross_entropy, lr=0.2, steps=3)
        inputs, labels = held_out.batch()
        logits = meta.functional_forward(model, maml.adapt(own.batch(slice(64))), inputs)
        scores.append((logits.argmax(1) == labels).float().mean().item())
    last = run.rounds()[-1]
    assert last["personal_accuracy"] == pytest.approx(sum(scores) / 4)
    assert last["personal_accuracy"] > last["unadapted_accuracy"]


def test_local_statistics_stay_with_each_client(tmp_path):
    settings = {"model": WITH_BATCH_NORM, "capture": {"rounds": [2], "count": 4}}
    run = scenarios.federate(tiny(batch_norm="local", **settings), tmp_path)
    seen = [Observation.load(file) for file in run.observations()]
    assert run.rounds()[-1]["bytes_up"] == sum(len(observation.payload) for observation in seen)
    assert not seen[0].model[1].running_mean.any()
    kept = [load_file(file) for file in (tmp_path / "checkpoint" / "clients").iterdir()]
    assert [state["statistics/1.num_batches_tracked"] for state in kept] == [2] * 4
    assert len({state["statistics/1.running_mean"].item() for state in kept}) == 4


@pytest.mark.parametrize("grants", [[], ["labels", "statistics"]])
def test_an_observation_holds_what_travels_and_what_is_granted(grants, tmp_path):
    config = tiny(model=WITH_BATCH_NORM, seed=987654321, capture={"rounds": [1], "grants": grants})
    (file,) = scenarios.federate(config, tmp_path).observations()
    seen = Observation.load(file)
    assert (seen.labels is not None) == bool(grants)
    assert seen.statistics["1.running_mean"].any()
    assert not seen.caveats
    assert not seen.model[1].running_mean.any()
    assert b"987654321" not in file.read_bytes()


def test_krum_picks_by_exact_distances_among_tiny_updates(tmp_path):
    settings = {"model": "cnn", "clients": 10, "rounds": 4, "max_examples": 16, "strategy": "krum"}
    capture = {"rounds": [1, 2, 3, 4], "count": 10}
    training = {"optimizer": {"learning_rate": 0.001}}
    run = scenarios.federate(tiny(capture=capture, training=training, **settings), tmp_path)
    seen = [Observation.load(file) for file in run.observations()]
    for at in (0, 10, 20):
        flat = [torch.cat([t.flatten() for t in one.update.values()]) for one in seen[at : at + 10]]
        distances = (torch.stack(flat).double()[:, None] - torch.stack(flat)).square().sum(2)
        best = seen[at + distances.sort().values[:, 1:9].sum(1).argmin()]
        expected = best.model[6].weight - best.update["6.weight"]
        torch.testing.assert_close(seen[at + 10].model[6].weight, expected, rtol=0, atol=1e-8)


def test_per_fedavg_counts_each_client_once(tmp_path):
    settings = {"partition": "dirichlet", "max_examples": None, "training": {"batch_size": None}}
    start, updates, new = one_round(tmp_path, strategy="per-fedavg", **settings)
    torch.testing.assert_close(new, start - updates.mean(0), atol=1e-6, rtol=0)


def test_fedadam_has_flowers_bias_correction(tmp_path):
    start, updates, new = one_round(tmp_path, strategy="fedadam")
    mean, rate = updates.mean(0), 0.01 * (1 - 0.99**2) ** 0.5 / (1 - 0.9**2)
    expected = start - rate * 0.1 * mean / (0.1 * mean.abs() + 1e-3)
    torch.testing.assert_close(new, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("strategy", ["fedtrimmedavg", flower.FedTrimmedAvg()])
def test_a_trimmed_mean_that_trims_nothing_says_so(strategy, tmp_path):
    with pytest.warns(UserWarning, match="trims nothing"):
        run = scenarios.federate(tiny(strategy=strategy), tmp_path)
    assert "trims nothing" in scenarios.write_report(run).read_text(encoding="utf-8")


def test_server_side_clipping_takes_an_update_of_zero(tmp_path):
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.0, 1.0, 4)
    found = trained(tmp_path, strategy=strategy, training={"optimizer": {"learning_rate": 0}})
    torch.testing.assert_close(found, Federation(tiny()).new_model().state_dict(), rtol=0, atol=0)


def test_a_strategy_may_alter_the_weights_that_it_sends(tmp_path):
    class Halving(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            halved = ArrayRecord({n: t / 2 for n, t in arrays.to_torch_state_dict().items()})
            return super().configure_train(server_round, halved, config, grid)

    found = trained(tmp_path, strategy=Halving(), training={"optimizer": {"learning_rate": 0}})
    torch.testing.assert_close(found["0.weight"], Federation(tiny()).new_model()[0].weight / 4)


def test_a_client_algorithm_takes_another_aggregator(tmp_path):
    start, updates, new = one_round(tmp_path, strategy="fedprox", aggregator="fedmedian")
    torch.testing.assert_close(new, start - updates.median(0).values, atol=1e-6, rtol=0)
    with pytest.raises(InputError, match="already an aggregator"):
        tiny(strategy="krum", aggregator="fedmedian")
