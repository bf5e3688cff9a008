"""Any task and any kind of defence reach a study's outputs."""

import csv

import pytest

import harness
import scenarios
from scenarios.studies.cells import expand

TINY = {"model": {"name": "mlp", "widths": [16]}, "clients": 2, "rounds": 1, "max_examples": 1}


class Flip(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs.flip(-1), targets


class Drown(harness.Defence):
    def apply(self, update, generator):
        return {name: t.clone().normal_(generator=generator) for name, t in update.items()}


@pytest.fixture
def defences(register):
    register(harness.DEFENCES, flip=Flip, drown=Drown)


def test_a_regression_shows_its_own_metric(tmp_path):
    config = scenarios.StudyConfig(
        federation=TINY | {"task": "regression"}, attack={"seconds": 0.1}
    )
    (row,) = scenarios.study(config, tmp_path)
    (last,) = scenarios.RunFolder(tmp_path / "runs" / row["runs"]["0"]).rounds()
    with (tmp_path / "results.csv").open(encoding="utf-8") as file:
        (line,) = csv.DictReader(file)
    assert (line["metric"], line["accuracy"]) == ("rmse", "")
    assert [float(line[k]) for k in ("rmse", "personal_rmse")] == [
        last["rmse"],
        last["personal_rmse"],
    ]
    table = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert "& RMSE &" in table
    assert f"{last['rmse']:#.4g}" in table
    assert (tmp_path / "figures" / "leakage-rmse-1.pdf").exists()
    assert "the task regression" in line["threat_model"]


def test_a_defence_of_the_batch_gets_a_control(defences):
    control, cell = expand(scenarios.StudyConfig(federation={"defences": ["flip"]}))
    assert (cell.control, cell.labels["defence"]) == (control, "flip")
    assert not harness.FederationConfig(**control.settings).defences


def test_a_defence_that_cannot_be_modelled_never_resists(defences, tmp_path):
    grid = {"defence": ["drown", "flip"]}
    config = scenarios.StudyConfig(federation=TINY, grid=grid, attack={"seconds": 0.1})
    control, drowned, flipped = scenarios.study(config, tmp_path)
    assert (control["verdict"], drowned["verdict"]) == ("leaks", "inconclusive")
    for name in ("report.html", "results.csv", "table.tex"):
        assert "has no stand-in" in (tmp_path / name).read_text(encoding="utf-8")
    assert not flipped["caveats"]
    assert "flip to each batch" in " ".join(flipped["threat_model"])
