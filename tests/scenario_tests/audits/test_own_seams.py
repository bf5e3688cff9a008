"""A modality or an audit from outside the package is run, stored and shown."""

import dataclasses
import json
from typing import ClassVar

import pytest
import torch

import attacks
import harness
import scenarios
from harness.data.dataset import LoadedData
from harness.modalities.examples import Examples
from harness.modalities.inputs import INPUTS, Inputs

TINY = {"model": {"name": "mlp", "widths": [16]}, "clients": 2, "rounds": 1, "max_examples": 1}


class PointInput(Inputs):
    example_shape: ClassVar = (3,)

    def placeholder(self, count=2):
        return torch.zeros(count, 3)


@dataclasses.dataclass
class Points(Examples):
    rows: torch.Tensor
    labels: torch.Tensor

    def __len__(self):
        return len(self.rows)

    def subset(self, index):
        return Points(*self.batch(index))

    def batch(self, index=slice(None)):
        return self.rows[index], self.labels[index]

    def to(self, device):
        return self

    def description(self):
        return PointInput()

    def truth(self):
        return {"inputs": self.rows, "labels": self.labels}


class Cloud(LoadedData):
    class_names, credit, inputs = ("<a>", "b"), "", PointInput()
    points = Points(torch.arange(1.0, 61).view(20, 3) / 60, torch.arange(20) % 2)
    row_labels = points.labels

    def shard(self, rows):
        return self.points.subset(rows)

    def test_examples(self):
        return self.points

    def public_knowledge(self):
        return {}

    def digest(self):
        return "cloud"


class CloudDataset(harness.Dataset):
    defaults: ClassVar = {"model": "line"}

    def load(self, root):
        return Cloud()


class Line(harness.Architecture):
    def build(self, inputs, classes):
        return torch.nn.Linear(3, classes)


class Rebuilt(attacks.Modality):
    leakage = attacks.Leakage("right", "right", "right")

    def attack(self, observation, budget, seed):
        weight, bias = observation.update.values()
        return attacks.Reconstruction(weight[:1] / bias[0], bias.argmin()[None], "divide", 0.0)

    def score(self, found, truth):
        assert found.description == PointInput()
        right = found.inputs.isclose(truth["inputs"], atol=1e-3).float().mean()
        return {"right": float(right), "baseline_right": 0.0}

    def is_broken(self, scores):
        return scores["right"] > 0.5


class Pooled(attacks.Modality):
    no_reconstruction = "pooling hides the points."


class PointView(scenarios.View):
    measures: ClassVar = {"right": scenarios.Measure("Numbers right")}

    def cards(self, compared):
        return scenarios.Table("Points", ["Class"], [["<" + compared.label_text(torch.tensor(0))]])


class FirstLabel(attacks.Audit):
    measure = "Label read from the bias"

    def guess(self, observation, seed):
        return [*observation.update.values()][-1].argmin()

    def score(self, case):
        is_right = case.guess == case.truth["labels"][0]
        return attacks.Finding(is_right, 1 / case.classes, is_right)


@pytest.fixture
def cloud(register):
    register(INPUTS, points=PointInput)
    register(harness.DATASETS, cloud=CloudDataset)
    register(harness.MODELS, line=Line)


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def test_rows_are_attacked_scored_and_shown_as_text(cloud, register, command, tmp_path):
    register(attacks.MODALITIES, points=Rebuilt)
    register(scenarios.VIEWS, points=PointView)
    printed = command("invert", "--dataset", "cloud", "--victims", 2, "--out", tmp_path / "run")
    assert "Numbers right (baseline)" in printed
    assert "1.00 (0.00)" in printed
    assert "<td>&lt;&lt;a&gt;</td>" in page(tmp_path / "run")
    assert [result["modality"] for result in scenarios.audit(tmp_path / "run")] == ["points"] * 2

    config = scenarios.StudyConfig(federation=TINY | {"dataset": "cloud", "model": "line"})
    (row,) = scenarios.study(config, tmp_path / "study")
    assert (row["verdict"], row["figures"]["leakage"]["mean"]) == ("leaks", 1)
    assert "&lt;&lt;a&gt;" in page(tmp_path / "study")


def test_where_reconstruction_does_not_apply_the_reason_is_given(
    cloud, register, command, tmp_path
):
    register(attacks.MODALITIES, points=Pooled)
    register(attacks.AUDITS, first=FirstLabel)
    reason = "Reconstruction does not apply: pooling hides the points."
    assert reason in command("invert", "--dataset", "cloud", "--out", tmp_path / "run")
    assert reason in page(tmp_path / "run")

    federation = TINY | {"dataset": "cloud", "model": "line"}
    config = scenarios.StudyConfig(federation=federation, grid={"defence": "noise"})
    rows = scenarios.study(config, tmp_path / "study")
    assert [(row["verdict"], row["failures"]) for row in rows] == [("inconclusive", {})] * 2
    assert rows[0]["audits"]["first"]["verdict"] == "leaks"
    for name in ("report.html", "results.csv", "table.tex"):
        assert reason in (tmp_path / "study" / name).read_text(encoding="utf-8")


def test_an_audit_is_put_to_stored_attacks_too(register, command, monkeypatch, tmp_path):
    command("invert", "--dataset", "digits", "--model", "mlp", "--out", tmp_path)
    register(attacks.AUDITS, first=FirstLabel)
    monkeypatch.delattr(attacks, "invert")
    assert "Label read from the bias" in command("invert", tmp_path)
    (file,) = tmp_path.glob("attacks/*/result.json")
    finding = json.loads(file.read_text())["audits"]["first"]
    assert (finding["figure"], finding["baseline"], finding["broken"]) == (1, 0.1, True)
    assert "<td>1.00 (0.10)</td><td>1/1</td><td>leaks</td>" in page(tmp_path)

    monkeypatch.setattr(attacks.AUDITS, "_registered", {"content": attacks.AUDITS["content"]})
    command("report", tmp_path)
    assert "needs its plug-in" in page(tmp_path)
    monkeypatch.undo()


def test_two_dimensions_do_not_make_a_graph():
    rows = attacks.Reconstruction(torch.zeros(2, 3), torch.zeros(2).long(), "", 0)
    with pytest.raises(harness.InputError, match="what kind of data"):
        scenarios.comparison_png(rows)
    graph = dataclasses.replace(rows, edge_index=torch.tensor([[0], [1]]))
    assert scenarios.comparison_png(graph).startswith(b"\x89PNG")
