import errno
import itertools
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from federations import TOP_K_WITH_FEEDBACK, WITH_BATCH_NORM, tiny, trained, weights_of
from flwr.serverapp.strategy import FedAvg

import scenarios
from harness import InputError, Observation
from harness.core.errors import RunError
from harness.federation.client import Client
from scenarios.runs.folder import locked

STATEFUL = {
    "model": WITH_BATCH_NORM,
    "strategy": "fedadam",
    "clients_per_round": 3,
    "batch_norm": "local",
    "keep_optimizer_state": True,
    "training": {"optimizer": {"optimizer": "adam"}},
    "defences": ["clip", "noise"],
    "capture": {"rounds": [2]},
    **TOP_K_WITH_FEEDBACK,
}


def results(folder):
    names = "model.safetensors", "rounds.jsonl", "observations/*", "checkpoint/clients/*"
    return {f.relative_to(folder): f.read_bytes() for name in names for f in folder.glob(name)}


def sabotage(monkeypatch, fault, clients):
    honest = Client._train

    def train(client, call, state):
        if call.client not in clients:
            return honest(client, call, state)
        if fault == "raises":
            raise OSError("<disk> on fire")
        if fault == "nan":
            with client._model.register_forward_hook(lambda _, __, output: output * torch.nan):
                return honest(client, call, state)
        answer = honest(client, call, state)
        data = bytearray(answer.files["update"])
        data[-1] ^= 1
        answer.files["update"] = bytes(data)
        return answer

    monkeypatch.setattr(Client, "_train", train)


@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "on fire"), ("nan", "NaN"), ("corrupt", "checksum")]
)
def test_a_faulty_client_is_left_out_and_counted(fault, reason, tmp_path, monkeypatch):
    sabotage(monkeypatch, fault, {2})
    run = scenarios.federate(tiny(rounds=1, capture={"rounds": [1], "count": 4}), tmp_path)
    (row,) = run.rounds()
    assert (row["clients"], list(row["failures"])) == (3, ["2"])
    assert reason in row["failures"]["2"]
    seen = [Observation.load(file) for file in run.observations()]
    expected = seen[0].model[0].weight - sum(one.update["0.weight"] for one in seen) / 3
    torch.testing.assert_close(weights_of(run)["0.weight"], expected)
    page = scenarios.write_report(run).read_text(encoding="utf-8")
    assert reason in page
    assert "<disk>" not in page


def test_a_refused_message_leaves_no_residual(tmp_path, monkeypatch):
    sabotage(monkeypatch, "corrupt", {2})
    scenarios.federate(tiny(**TOP_K_WITH_FEEDBACK), tmp_path)
    kept = sorted(file.stem for file in (tmp_path / "checkpoint" / "clients").iterdir())
    assert kept == ["0-2", "1-2", "3-2"]


def test_a_run_that_lost_a_residual_is_not_resumed(tmp_path):
    scenarios.federate(tiny(**TOP_K_WITH_FEEDBACK), tmp_path)
    (tmp_path / "checkpoint" / "clients" / "1-2.safetensors").unlink()
    with pytest.raises(InputError, match=r"1-2\.safetensors is damaged: it is missing"):
        scenarios.federate(tiny(rounds=3, **TOP_K_WITH_FEEDBACK), tmp_path, resume=True)
    assert (tmp_path / "model.safetensors").exists()


def test_a_round_with_no_good_reply_stops_the_run(tmp_path, monkeypatch):
    sabotage(monkeypatch, "raises", range(4))
    with pytest.raises(RunError, match=r"Round 1 had no good reply.*on fire"):
        scenarios.federate(tiny(), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    config = tiny(**STATEFUL)
    expected = results(scenarios.federate(config, tmp_path / "unbroken").path)
    write = Path.write_bytes

    def filling_after(allowed):
        writes = itertools.count()

        def write_bytes(path, data):
            if next(writes) < allowed:
                return write(path, data)
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")

        return write_bytes

    for allowed in itertools.count():
        folder = tmp_path / str(allowed)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", filling_after(allowed))
            try:
                scenarios.federate(config, folder)
                break
            except OSError:
                pass
        scenarios.federate(config, folder, resume=True)
        assert results(folder) == expected, f"after {allowed} writes"
    assert allowed >= 15


KILLED_INSIDE_A_CHECKPOINT = """
import itertools, os, runpy, signal, sys

checkpoints = itertools.count(1)

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("server.safetensors"):
        if next(checkpoints) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
runpy.run_module("scenarios.cli", run_name="__main__")
"""


def test_kill_9_then_resume_gives_the_unbroken_run(command, tmp_path):
    """It dies when a round's client states are in place, and the server's is not yet."""
    (tmp_path / "run.toml").write_text(
        'clients = 4\nrounds = 5\nmax_examples = 8\nstrategy = "fedavgm"\n'
        'compressor = "topk"\nerror_feedback = true\nthreads = 1'
    )
    command("federate", tmp_path / "run.toml", "--out", tmp_path / "unbroken")
    killed = tmp_path / "killed"
    arguments = "federate", tmp_path / "run.toml", "--out", killed
    code = subprocess.call([sys.executable, "-c", KILLED_INSIDE_A_CHECKPOINT, *arguments])
    assert code == -signal.SIGKILL
    assert (killed / "checkpoint" / "server.safetensors").exists()
    assert list(killed.glob("checkpoint/.server.safetensors.*"))
    assert not (killed / "model.safetensors").exists()
    command("federate", "--resume", "--out", killed)
    assert results(killed) == results(tmp_path / "unbroken")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw_8bit", "adafactor"])
def test_a_finished_run_can_be_extended(optimizer, tmp_path):
    settings = STATEFUL | {"training": {"optimizer": {"optimizer": optimizer}}}
    settings |= {"model": {"name": "mlp"}, "batch_norm": "average"}
    trained(tmp_path / "a", **settings)
    extended = scenarios.federate(tiny(rounds=3, **settings), tmp_path / "a", resume=True)
    expected = trained(tmp_path / "b", rounds=3, **settings)
    torch.testing.assert_close(weights_of(extended), expected, rtol=0, atol=0)


def test_a_strategy_whose_state_was_not_stored_is_not_resumed(tmp_path):
    strategy = FedAvg()
    strategy.dice = random.Random(0)
    scenarios.federate(tiny(strategy=strategy), tmp_path)
    with pytest.raises(InputError, match="'dice' could not be stored"):
        scenarios.federate(tiny(strategy=strategy, rounds=3), tmp_path, resume=True)
    assert scenarios.RunFolder(tmp_path).settings["rounds"] == 2


@pytest.mark.parametrize("damaged", ["rounds.jsonl", "checkpoint/server.safetensors"])
def test_a_damaged_run_is_refused_and_left_as_it_is(damaged, refused, tmp_path):
    scenarios.federate(tiny(), tmp_path)
    (tmp_path / damaged).write_text("")
    before = results(tmp_path), (tmp_path / "config.json").read_text()
    assert damaged in refused("federate", "--resume", "--rounds", 3, "--out", tmp_path)
    assert (results(tmp_path), (tmp_path / "config.json").read_text()) == before


def test_an_extension_that_stops_does_not_look_finished(refused, tmp_path, monkeypatch):
    scenarios.federate(tiny(rounds=1), tmp_path)
    honest = Client._train
    monkeypatch.setattr(
        Client, "_train", lambda *call: honest(*call) if call[1].round < 3 else 1 / 0
    )
    with pytest.raises(RunError):
        scenarios.federate(tiny(rounds=4), tmp_path, resume=True)
    assert not (tmp_path / "model.safetensors").exists()
    assert "already had 2" in refused("federate", "--resume", "--rounds", 2, "--out", tmp_path)


def test_a_run_is_never_overwritten_or_changed_unasked(refused, command, tmp_path):
    scenarios.federate(tiny(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = results(tmp_path)
    assert "already holds a run" in refused("federate", "--out", tmp_path)
    assert "seed was 0, and is now 1" in refused(
        "federate", "--resume", "--seed", 1, "--out", tmp_path
    )
    assert "already had 2" in refused("federate", "--resume", "--rounds", 1, "--out", tmp_path)
    assert "not a run folder" in refused("federate", "--resume", "--out", tmp_path / "typo")
    assert "is not empty" in refused("federate", "--overwrite", "--out", tmp_path / "checkpoint")
    with locked(tmp_path):
        assert "Another process" in refused("federate", "--overwrite", "--out", tmp_path)
    assert results(tmp_path) == before

    command("federate", "--rounds", 1, "--max-examples", 1, "--overwrite", "--out", tmp_path)
    assert len(scenarios.RunFolder(tmp_path).rounds()) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"
