"""Any task and any kind of defence reach a study's outputs."""

import csv
import html

import pytest
import torch

import harness
import scenarios
from scenarios.studies.cells import expand

TINY = {"model": {"name": "mlp", "widths": [16]}, "clients": 2, "rounds": 1, "max_examples": 1}


class Flip(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs.flip(-1), targets


class Shuffle(harness.Defence):
    def apply(self, update, generator):
        orders = {n: torch.randperm(t.numel(), generator=generator) for n, t in update.items()}
        return {name: t.flatten()[orders[name]].view_as(t) for name, t in update.items()}


class Shrink(harness.Defence):
    def apply(self, update, generator):
        return {name: 0.1 * t for name, t in update.items()}


class PublicSigns(harness.Defence):
    def apply(self, update, generator):
        public = torch.Generator().manual_seed(7)
        return {n: t * torch.randn(t.shape, generator=public).sign() for n, t in update.items()}


class HeadRow(harness.Defence):
    def apply(self, update, generator):
        head = [*update][-2]
        row = torch.randn(update[head].shape[1], generator=generator)
        return update | {head: update[head] + row}


@pytest.fixture
def defences(register):
    register(
        harness.DEFENCES, flip=Flip, shuffle=Shuffle, tenth=Shrink, signs=PublicSigns, row=HeadRow
    )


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
    assert "RMSE & Personal &" in table
    assert f"{last['rmse']:#.4g}" in table
    assert (tmp_path / "figures" / "leakage-rmse-1.pdf").exists()
    assert "the task regression" in line["threat_model"]


def test_a_defence_of_the_batch_gets_a_control(defences):
    control, cell = expand(scenarios.StudyConfig(federation={"defences": ["flip"]}))
    assert (cell.control, cell.labels["defence"]) == (control, "flip")
    assert not harness.FederationConfig(**control.settings).defences


def test_a_defence_that_cannot_be_modelled_never_resists(defences, tmp_path):
    grid = {"defence": ["shuffle", "flip"]}
    config = scenarios.StudyConfig(federation=TINY, grid=grid, attack={"seconds": 0.1})
    control, shuffled, flipped = scenarios.study(config, tmp_path)
    assert (control["verdict"], shuffled["verdict"]) == ("leaks", "inconclusive")
    assert "shuffle" in shuffled["why"]
    for name in ("report.html", "results.csv", "table.tex"):
        assert shuffled["why"] in html.unescape((tmp_path / name).read_text(encoding="utf-8"))
    assert "model" not in " ".join(flipped["caveats"])
    assert "flip to each batch" in " ".join(flipped["threat_model"])


def test_public_maps_leak_with_no_help_from_their_author(defences, tmp_path):
    federation = TINY | {"model": "cnn", "capture": {"count": 1}}
    config = scenarios.StudyConfig(
        federation=federation,
        grid={"defence": ["tenth", "signs", "row"]},
        attack={"seconds": None, "method": {"name": "matching", "iterations": 100}},
    )
    rows = scenarios.study(config, tmp_path)
    assert [(row["verdict"], row["audits"]["content"]["how"]) for row in rows] == [
        ("leaks", None)
    ] * 4
