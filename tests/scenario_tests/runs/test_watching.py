"""What people watch during a run: each client's score, a callback, and TensorBoard."""

import gc
import tracemalloc

import numpy as np
import pytest
from federations import tiny, weights_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import scenarios
from harness.federation import checkpoint
from harness.federation.federation import Federation
from scenarios.cli import app


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_each_client_is_scored_and_the_worst_tenth_is_reported(task, tmp_path):
    config = tiny(clients=20, partition="shards", task=task, model={"name": "mlp", "widths": [16]})
    run, federation = scenarios.federate(config, tmp_path), Federation(config)
    model, main = federation.new_model(), federation.metrics[0]
    model.load_state_dict(weights_of(run))
    batches = [federation.data.shard(rows).batch() for rows in federation.shards]
    expected = [federation.task.metrics(model(x).detach(), y)[main] for x, y in batches]
    last = run.rounds()[-1]
    assert last["client_scores"][main] == pytest.approx(expected, rel=1e-5)
    worst = sorted(expected)[:2] if task == "classification" else sorted(expected)[-2:]
    assert last[f"worst_decile_{main}"] == pytest.approx(np.mean(worst), rel=1e-5)
    page = scenarios.write_report(run).read_text(encoding="utf-8")
    assert "Worst tenth of clients" in page
    assert f"{main} on its own data" in page


def test_a_callback_sees_each_round_and_can_stop_the_run(tmp_path):
    seen = []

    def watch(row):
        seen.append(row)
        return np.int64(row["round"]) >= 3

    config = tiny(rounds=6, evaluate_every=2)
    run = scenarios.federate(config, tmp_path / "a", callback=watch)
    assert seen == run.rounds()
    assert len(seen) == 3
    short = scenarios.federate(tiny(rounds=3), tmp_path / "b")
    assert weights_of(run)["0.weight"].equal(weights_of(short)["0.weight"])
    assert "Test accuracy, round 2" in scenarios.write_report(run).read_text(encoding="utf-8")
    assert len(scenarios.federate(config, tmp_path / "a", resume=True, callback=str).rounds()) == 6


@pytest.mark.parametrize("logged_before", [True, False])
def test_tensorboard_has_each_round_once_after_a_resume(logged_before, tmp_path, command):
    scenarios.federate(tiny(), tmp_path, tensorboard=logged_before)
    command("federate", "--resume", "--rounds", 4, "--tensorboard", "--out", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rows = scenarios.RunFolder(tmp_path).rounds()
    for key in ("accuracy", "train_loss", "bytes_down"):
        assert [event.value for event in events.Scalars(key)] == pytest.approx(
            [r[key] for r in rows]
        )
    assert events.Histograms("clients/accuracy")[-1].histogram_value.num == 4
    scenarios.federate(tiny(), tmp_path, overwrite=True)
    assert not (tmp_path / "tensorboard").exists()


def test_a_round_holds_neither_all_replies_nor_all_states(tmp_path, monkeypatch):
    """Messages and states are bytes, which `tracemalloc` sees."""
    monkeypatch.setattr(checkpoint, "_MOST_BYTES_HELD", 2**19)

    def peak(clients):
        settings = {"model": {"name": "mlp", "widths": [1000]}, "rounds": 1, "max_examples": 1}
        config = tiny(clients=clients, compressor="cast", error_feedback=True, **settings)
        gc.collect()
        tracemalloc.start()
        scenarios.federate(config, tmp_path / str(clients))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(60) - peak(6) < 5 * 4 * 75_010


def test_the_terminal_shows_the_engines_reason_and_the_worst_adapted_tenth(tmp_path):
    options = ["--clients", "2", "--rounds", "1", "--strategy", "reptile", "--verbose"]
    output = CliRunner().invoke(app, ["federate", *options, "--out", str(tmp_path)]).output
    assert "Clients run one by one: vectorising pays from" in output
    worst = min(scenarios.RunFolder(tmp_path).rounds()[-1]["client_scores"]["personal_accuracy"])
    assert "Worst tenth, adapted" in output
    assert f"{worst:.1%}" in output
