"""Drop-outs, Byzantine clients, rate schedules, augmentation and the downlink."""

import pytest
import torch
from federations import tiny, trained, weights_of
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file

import harness
import scenarios
from harness import InputError, Observation
from harness.federation.federation import Federation

EVERYONE = {"capture": {"rounds": [1], "count": 4}, "rounds": 1}


def messages(folder, **settings):
    run = scenarios.federate(tiny(**EVERYONE | settings), folder)
    return run, [Observation.load(file) for file in run.observations()]


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", FedAvg(min_train_nodes=2)])
def test_a_round_that_every_client_misses_is_skipped(strategy, tmp_path):
    run = scenarios.federate(tiny(client_dropout=0.7, rounds=30, strategy=strategy), tmp_path)
    rows = run.rounds()
    assert sum(row["dropped"] for row in rows) == pytest.approx(0.7 * 120, rel=0.15)
    skipped = [at for at, row in enumerate(rows) if row.get("skipped") and at]
    assert skipped
    for at in skipped:
        assert (rows[at]["loss"], rows[at]["bytes_up"]) == (rows[at - 1]["loss"], 0)
    assert "left the model as it was" in scenarios.write_report(run).read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "factor"), [("sign-flip", -3), ("scale", 3)])
def test_byzantine_clients_send_a_multiple_of_their_update(name, factor, tmp_path):
    run, seen = messages(tmp_path / "a", byzantine={"name": name, "factor": 3, "fraction": 0.5})
    chosen = run.provenance()["byzantine_clients"]
    assert len(chosen) == 2
    for client, honest in enumerate(messages(tmp_path / "b")[1]):
        expected = honest.update["0.weight"] * (factor if client in chosen else 1)
        torch.testing.assert_close(seen[client].update["0.weight"], expected)
        assert bool(seen[client].caveats) == (client in chosen)


def test_label_flippers_train_on_the_opposite_class():
    flipped, honest = Federation(tiny(byzantine="label-flip")), Federation(tiny())
    for client in range(4):
        labels = honest.draw(client, 1).labels
        assert flipped.draw(client, 1).labels.equal(
            9 - labels if client in flipped.byzantine else labels
        )


def test_a_median_withstands_what_breaks_the_mean(tmp_path):
    settings = {
        "clients": 10,
        "rounds": 8,
        "max_examples": None,
        "model": {"name": "mlp", "widths": [32]},
    }
    settings["byzantine"] = {"name": "sign-flip", "factor": 5}
    mean, median = (
        scenarios.federate(tiny(strategy=name, **settings), tmp_path / name).rounds()[-1][
            "accuracy"
        ]
        for name in ("fedavg", "fedmedian")
    )
    assert mean < 0.3 < 0.75 < median


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (
            {"name": "step", "every": 2, "gamma": 0.5},
            lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5),
        ),
        (
            {"name": "cosine", "final": 0.1},
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 5, 0.01),
        ),
    ],
)
def test_rate_schedules_are_torchs(schedule, reference, tmp_path):
    config = tiny(rate_schedule=schedule, rounds=5, capture={"rounds": [1, 2, 3, 4, 5]})
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler = reference(optimizer)
    for at, file in enumerate(scenarios.federate(config, tmp_path).observations(), 1):
        seen = Observation.load(file)
        assert seen.training.optimizer.learning_rate == pytest.approx(scheduler.get_last_lr()[0])
        torch.testing.assert_close(seen.replay(Federation(config).draw(0, at)), seen.update)
        optimizer.step()
        scheduler.step()


def test_augmented_images_are_flips_and_crops_and_are_the_truth(tmp_path):
    augment = ["flip", {"name": "crop", "padding": 1}]
    run, seen = messages(tmp_path, augment=augment, max_examples=60)
    truth = load_file(run.path / "truth" / run.observations()[0].name)
    padded = torch.nn.functional.pad(Federation(tiny(max_examples=60)).draw(0, 1).pixels(), [1] * 4)
    views = [
        v[..., y : y + 8, x : x + 8]
        for v in (padded, padded.flip(-1))
        for y in range(3)
        for x in range(3)
    ]
    matches = (torch.stack(views) == truth["inputs"]).flatten(2).all(2)
    assert matches.any(0).all()
    assert matches.any(1).sum() > 14
    examples = harness.ImageExamples(truth["inputs"], truth["labels"], seen[0].inputs)
    torch.testing.assert_close(seen[0].replay(examples), seen[0].update)


def test_clients_start_from_the_compressed_weights_and_the_server_keeps_its_own(tmp_path):
    downlink = {"name": "quantize", "bits": 4}
    run, seen = messages(tmp_path / "a", downlink=downlink, model="cnn")
    start = Federation(tiny(model="cnn")).new_model().state_dict()
    compressor = harness.build_compressor("quantize", bits=4)
    torch.testing.assert_close(
        seen[0].model.state_dict(), compressor.decompress(compressor.compress(start))
    )
    mean = sum(one.update["6.weight"] for one in seen) / 4
    torch.testing.assert_close(weights_of(run)["6.weight"], start["6.weight"] - mean)
    harness.save_payload(compressor.compress(start), tmp_path / "payload")
    assert run.rounds()[0]["bytes_down"] == 4 * (tmp_path / "payload").stat().st_size
    dense = messages(tmp_path / "b", model="cnn")[0].rounds()[0]
    assert dense["bytes_down"] == pytest.approx(dense["bytes_up"], rel=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"client_dropout": 1}, "client_dropout: must be less than 1"),
        ({"byzantine": {"name": "scale", "fraction": 0.01}}, "of 4 clients is none"),
        ({"byzantine": "label-flip", "task": "regression"}, "task with classes"),
        ({"rate_schedule": "cosine", "rate_decay": 0.9}, "either this or rate_decay"),
        ({"rate_schedule": "step"}, "rate_schedule.every"),
        ({"augment": {"name": "crop", "padding": 8}}, "all of an image"),
        ({"augment": "flip", "dataset": "generated-graph", "model": "gat"}, "applies to images"),
        ({"downlink": "zip"}, "downlink: There is no compressor"),
        ({"strategy": "reptile", "aggregator": "fedmedian"}, "Reptile is its aggregator"),
        ({"strategy": legacy.FedAvg()}, "legacy API"),
        ({"gpu_fraction": 0.5, "engine": "ray"}, "gpu_fraction: this needs"),
        ({"gpu_fraction": 0.5, "device": "cuda"}, "gpu_fraction: this needs"),
    ],
)
def test_a_setting_is_checked_before_training(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        trained(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"client_dropout": 0.4, "byzantine": "sign-flip", "augment": "flip", "strategy": "fedavgm"},
        {"rate_schedule": "cosine", "downlink": {"name": "quantize", "stochastic": True}},
        {"privacy": {"epsilon": 8, "quantile": 0.5}, "clients_per_round": 2, "strategy": "fedadam"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_run_that_is_cut_off_resumes_exactly_from_its_stored_settings(
    settings, command, tmp_path
):
    def cut_off(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    config = tiny(rounds=4, **settings)
    with pytest.raises(KeyboardInterrupt):
        scenarios.federate(config, tmp_path / "a", callback=cut_off)
    command("federate", "--resume", "--out", tmp_path / "a")
    scenarios.federate(config, tmp_path / "b")
    for name in ("model.safetensors", "rounds.jsonl"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
