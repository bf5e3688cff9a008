"""A study that version 0.1 wrote opens, and its runs are reused where they are still right."""

import json
import shutil
from pathlib import Path

import pytest

import attacks
import harness
import scenarios
from harness.federation.server import Server
from scenarios.studies.plan import plan

RELEASED = Path(__file__).parents[2] / "fixtures" / "format-1" / "study"
STORED = json.loads((RELEASED / "config.json").read_text())
(CELL,) = json.loads((RELEASED / "results.json").read_text())["cells"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "study")


def study(**changes):
    return scenarios.StudyConfig(federation=STORED["federation"] | changes, attack={"seconds": 0.1})


def is_reused(folder, config):
    ((job,),) = plan(config, folder / "runs").jobs.values()
    return job.key == CELL["runs"]["0"]


def test_its_report_is_written_again(folder):
    scenarios.write_report(folder)
    assert f"{CELL['figures']['accuracy']['mean']:.1%}" in (folder / "report.html").read_text(
        "utf-8"
    )


def test_nothing_is_trained_or_attacked_again(folder, monkeypatch):
    monkeypatch.delattr(Server, "run")
    monkeypatch.delattr(attacks, "invert")
    (row,) = scenarios.study(study(), folder)
    assert (row["runs"], row["failures"], row["verdict"]) == (CELL["runs"], {}, CELL["verdict"])
    assert row["figures"]["leakage"] == pytest.approx(CELL["figures"]["leakage"])
    assert row["audits"]["labels"]["figure"] is not None


@pytest.mark.parametrize(
    "changes",
    [{"seed": 1}, {"rounds": 2}, {"task": "regression"}, {"training": {"epochs": 2}}],
    ids=str,
)
def test_a_run_of_other_settings_is_not_taken(folder, changes):
    assert not is_reused(folder, study(**changes))


def test_a_run_on_other_data_is_not_taken(folder):
    (file,) = folder.glob("runs/*/provenance.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data_sha256": "0"}))
    assert not is_reused(folder, study())


@pytest.mark.parametrize(("partition", "is_right"), [("iid", True), ("dirichlet", False)])
def test_per_fedavg_is_reused_only_with_equal_clients(folder, partition, is_right):
    config = study(
        strategy="per-fedavg", partition=partition, max_examples=570 if is_right else None
    )
    ((job,),) = plan(config).jobs.values()
    settings = harness.FederationConfig(**job.settings).model_dump(mode="json")
    (file,) = folder.glob("runs/*/config.json")
    file.write_text(json.dumps({"format_version": 1, "kind": "federation"} | settings))
    assert is_reused(folder, config) == is_right
