"""A study reuses the work that its folder holds."""

import json
import shutil

import pytest

import attacks
import scenarios
from harness.federation.server import Server


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def test_a_new_attack_needs_no_training_and_a_repeat_no_attack(copied, command, monkeypatch):
    trained = count_calls(monkeypatch, Server, "run")
    attacked = count_calls(monkeypatch, attacks, "invert")
    before = (copied / "out" / "results.csv").read_bytes()
    command("study", copied / "study.toml", "--out", copied / "out")
    assert (len(trained), len(attacked)) == (0, 0)
    assert (copied / "out" / "results.csv").read_bytes() == before
    changes = "--set", "attack.seed=1", "--set", "grid.seed=[0]", "--set", "grid.defence=none"
    command("study", copied / "study.toml", "--out", copied / "out", *changes)
    assert (len(trained), len(attacked)) == (0, 8)


def test_an_interrupted_study_resumes(finished, refused, tmp_path, monkeypatch):
    config = scenarios.StudyConfig(
        federation={
            "model": {"name": "mlp", "widths": [16]},
            "clients": 2,
            "rounds": 2,
            "max_examples": 1,
        },
        grid={"seed": [0, 1]},
        attack={"seconds": 0.1},
    )
    commit = Server._commit

    def stop_in_the_second_run(server):
        commit(server)
        if server.federation.config.seed == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Server, "_commit", stop_in_the_second_run)
        with pytest.raises(KeyboardInterrupt):
            scenarios.study(config, tmp_path)
    assert "unfinished" in refused("report", tmp_path)
    rounds = count_calls(monkeypatch, Server, "_train")
    (row,) = scenarios.study(config, tmp_path)
    assert len(rounds) == 1
    assert row["figures"]["accuracy"] == finished[1][0]["figures"]["accuracy"]


def test_a_failed_seed_is_shown_and_never_averaged_away(copied, monkeypatch):
    shutil.rmtree(copied / "out" / "runs" / finished_key(copied, cell=3, seed="1"))
    monkeypatch.setattr(Server, "run", lambda *_: 1 / 0)
    row = scenarios.study(copied / "study.toml", copied / "out")[2]
    assert (row["figures"], row["verdict"]) == (None, "inconclusive")
    for name in ("results.csv", "report.html"):
        assert "ZeroDivisionError" in (copied / "out" / name).read_text(encoding="utf-8")
    assert "1 of 2 seeds failed" in (copied / "out" / "table.tex").read_text(encoding="utf-8")


def finished_key(folder, cell, seed):
    return json.loads((folder / "out" / "results.json").read_text())["cells"][cell - 1]["runs"][
        seed
    ]
