"""What each client algorithm sends, what an attacker makes of it, and what it refuses."""

import warnings

import pytest
import torch
from federations import WITH_BATCH_NORM, tiny, trained, weights_of
from torch import nn

import attacks
import harness
import scenarios
from harness import InputError, Observation
from harness.channel.messages import joined
from harness.federation.checkpoint import Checkpoint
from harness.federation.federation import Federation

pytestmark = pytest.mark.filterwarnings("ignore:Clients keep some weights")
each_algorithm = pytest.mark.parametrize(
    "name", ["scaffold", "fednova", "ditto", "fedper", "fedbn"]
)
MLP = {"name": "mlp", "widths": [128]}


def with_batch_norm():
    layers = nn.Linear(64, 128), nn.ReLU(), nn.BatchNorm1d(128), nn.Linear(128, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def captured(folder, name, **settings):
    model = WITH_BATCH_NORM if name == "fedbn" else MLP
    config = tiny(**{"model": model, "strategy": name} | settings)
    run, federation = scenarios.federate(config, folder), Federation(config)
    seen = [Observation.load(file, model=federation.new_model()) for file in run.observations()]
    return run, seen, federation


@each_algorithm
def test_a_message_replays_unless_a_caveat_names_private_state(tmp_path, name):
    settings = {"rounds": 3, "clients_per_round": 2, "training": {"batch_size": 4, "epochs": 2}}
    capture = {"rounds": [1, 2, 3], "count": 2}
    _, seen, federation = captured(tmp_path, name, capture=capture, **settings)
    turns = [(client, t) for t in (1, 2, 3) for client in federation.participation.present(t)]
    is_back = [
        any(client == earlier for earlier, _ in turns[:at]) for at, (client, _) in enumerate(turns)
    ]
    assert set(is_back[2:]) == {True, False}
    for one, turn, was_there in zip(seen, turns, is_back, strict=True):
        replayed, sent = one.replay(federation.draw(*turn)), joined(one.update, one.extras)
        assert replayed.keys() == sent.keys()
        is_exact = all(torch.allclose(replayed[n], t, atol=1e-5) for n, t in sent.items())
        has_state = was_there and name in ("fedper", "fedbn")
        assert (is_exact, len(one.caveats)) == (not has_state, has_state)


@pytest.mark.parametrize(
    ("name", "last"), [("scaffold", 3), ("fednova", 3), ("ditto", 3), ("fedper", 3), ("fedbn", 1)]
)
def test_a_message_gives_its_batch_away(tmp_path, name, last):
    model = with_batch_norm if name == "fedbn" else MLP
    _, (seen,), federation = captured(
        tmp_path, name, model=model, rounds=last, max_examples=3, capture={"rounds": [last]}
    )
    found, truth = attacks.invert(seen).inputs, federation.draw(0, last).pixels()
    assert torch.cdist(truth.flatten(1), found.flatten(1)).amin(1).max() < 0.08  # 40 dB


def test_the_variate_that_an_attacker_gets_is_the_sum_of_what_was_sent(tmp_path):
    _, (*earlier, last), _ = captured(tmp_path, "scaffold", rounds=3, capture={"rounds": [1, 2, 3]})
    sent = {name: sum(one.extras[name] for one in earlier) / 0.1 for name in last.extras}
    torch.testing.assert_close(last.algorithm_state, sent)


@pytest.mark.parametrize("rate", [0.001, 1])
def test_top_k_shares_its_entries_between_the_update_and_the_variate(tmp_path, rate):
    training = {"batch_size": 2, "optimizer": {"learning_rate": rate}}
    settings = {"compressor": "topk", "training": training, "capture": {"rounds": [1]}}
    _, (seen,), _ = captured(tmp_path, "scaffold", rounds=1, **settings)
    update, extras = (sum(map(torch.count_nonzero, p.values())) for p in (seen.update, seen.extras))
    assert abs(update - extras) <= 1 < update


@pytest.mark.parametrize(
    "channel", [{"compressor": "topk"}, {"defences": [{"name": "noise", "std": 0.1}]}]
)
def test_behind_a_lossy_channel_a_failed_attack_on_scaffold_proves_nothing(tmp_path, channel):
    run, (seen,), _ = captured(tmp_path, "scaffold", capture={"rounds": [2]}, **channel)
    assert not seen.algorithm_state
    (result,) = scenarios.audit(run, seconds=0.2)
    assert "state from earlier rounds" in result["caveats"][0]


def test_one_clip_and_one_epsilon_cover_scaffolds_update_and_variate(tmp_path):
    clip, capture = {"name": "clip", "norm": 0.01}, {"rounds": [2]}
    _, (seen,), _ = captured(tmp_path / "a", "scaffold", defences=[clip], capture=capture)
    sent = torch.cat([t.flatten() for t in joined(seen.update, seen.extras).values()])
    assert sent.norm() == pytest.approx(0.01, rel=1e-4)
    settings = {"defences": [clip, {"name": "noise", "std": 0.1}], "capture": capture}
    run, (seen,), _ = captured(tmp_path / "b", "scaffold", **settings)
    assert seen.extras["1.weight"].std() == pytest.approx(0.1, rel=0.05)
    fedavg = captured(tmp_path / "c", "fedavg", **settings)[0]
    assert run.rounds()[-1]["epsilon"] == fedavg.rounds()[-1]["epsilon"] > 0


@each_algorithm
def test_a_resumed_run_is_the_unbroken_one(tmp_path, monkeypatch, name):
    settings = {"strategy": name, "model": WITH_BATCH_NORM, "clients_per_round": 3}
    settings |= {"personalisation": {}, "rate_decay": 0.9}
    commit = Checkpoint.commit

    def die_in_round_3(self, tensors, header):
        if header["round"] == 3:
            self._flush()  # The clients' new states are on the disk, and must not count.
            raise KeyboardInterrupt
        commit(self, tensors, header)

    monkeypatch.setattr(Checkpoint, "commit", die_in_round_3)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "a", rounds=4, **settings)
    monkeypatch.undo()
    resumed = scenarios.federate(tiny(rounds=4, **settings), tmp_path / "a", resume=True)
    unbroken = scenarios.federate(tiny(rounds=4, **settings), tmp_path / "b")
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)
    assert resumed.rounds()[-1] == unbroken.rounds()[-1]


def test_scaffolds_variates_count_in_the_bytes(tmp_path):
    scaffold, fedavg = (captured(tmp_path / n, n)[0].rounds()[0] for n in ("scaffold", "fedavg"))
    assert scaffold["bytes_up"] == pytest.approx(2 * fedavg["bytes_up"], rel=0.02)


def test_dittos_message_is_fedavgs_whatever_else_the_client_keeps(tmp_path):
    settings = {
        "model": WITH_BATCH_NORM,
        "personalisation": {},
        "training": {"optimizer": "adam"},
        "keep_optimizer_state": True,
    }
    ditto, fedavg = (trained(tmp_path / n, strategy=n, **settings) for n in ("ditto", "fedavg"))
    torch.testing.assert_close(ditto, fedavg, rtol=0, atol=0)


@each_algorithm
def test_engines_agree(tmp_path, name):
    with warnings.catch_warnings(action="ignore"):
        one, other = (
            captured(tmp_path / engine, name, engine=engine, personalisation={})[0]
            for engine in ("sequential", "vectorised")
        )
    torch.testing.assert_close(weights_of(one), weights_of(other))
    loss = pytest.approx(other.rounds()[-1]["personal_loss"], rel=1e-4)
    assert one.rounds()[-1]["personal_loss"] == loss


@pytest.mark.parametrize("name", ["scaffold", "fednova", "ditto", "fedper"])
def test_dp_sgd_spends_what_it_does_under_fedavg(tmp_path, name):
    settings = {"max_examples": None, "personalisation": {}}
    settings["training"] = {"batch_size": 150, "rule": "dp-sgd"}
    settings["model"] = {"name": "mlp", "widths": [4]}
    own, fedavg = (captured(tmp_path / n, n, **settings)[0].rounds()[-1] for n in (name, "fedavg"))
    assert own["epsilon"] == fedavg["epsilon"] > 0


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ("scaffold", {"training": {"optimizer": "adam"}}, "optimizer: SCAFFOLD .* Use 'sgd'"),
        ("scaffold", {"training": {"optimizer": {"sgd_momentum": 0.9}}}, "sgd_momentum: .* be 0"),
        ("scaffold", {"training": {"optimizer": {"learning_rate": 0}}}, "cannot be 0"),
        ("scaffold", {"training": {"proximal_mu": 0.1}}, "proximal_mu: .* be 0"),
        ("scaffold", {"aggregator": "mean"}, "aggregator: .* control variate"),
        ("scaffold", {"privacy": {"noise_multiplier": 1}}, "privacy: .* needs more"),
        ("fednova", {"privacy": {"noise_multiplier": 1}}, "privacy: .* needs more"),
        ("fednova", {"training": {"optimizer": "adagrad"}}, "optimizer: FedNova .* Use 'sgd'"),
        ("fednova", {"training": {"proximal_mu": 10}}, "below 1 / the learning rate"),
        ("fednova", {"aggregator": "fedmedian"}, "aggregator: .* would be FedAvg"),
        ("fednova", {"keep_optimizer_state": True}, "momentum that starts at 0"),
        ("fedbn", {"model": MLP}, "this model trains none"),
        ({"name": "fedper", "personal_layers": 9}, {}, "nothing is shared"),
        ({"name": "fedper", "personal_layers": ["head"]}, {}, "no module 'head'"),
        ({"name": "fedper", "personal_layers": []}, {}, "personal_layers"),
    ],
)
def test_settings_outside_a_papers_derivation_are_refused(tmp_path, strategy, settings, message):
    with pytest.raises(InputError, match=message):
        scenarios.federate(tiny(strategy=strategy, **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_fedper_keeps_a_parametrised_layer_whole():
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))
    kept = harness.ALGORITHMS.build("fedper").local_weights(model)
    assert kept == [name for name, _ in model.named_parameters() if name.startswith("1.")]


@pytest.mark.parametrize("name", ["scaffold", "ditto"])
def test_a_bfloat16_model_trains(tmp_path, name):
    class Half(nn.Linear):
        def forward(self, images):
            return super().forward(images.flatten(1).bfloat16()).float()

    config = tiny(strategy=name, model=lambda: Half(64, 10).bfloat16(), max_examples=None)
    last = scenarios.federate(config, tmp_path).rounds()[-1]
    assert last["accuracy"] > 0.6
    assert not last["failures"]
