"""A table from its file to the report of what its clients leaked."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import torch

import attacks
import scenarios
from harness import FederationConfig, Observation


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(18, 90, 400), "weight": rng.integers(50, 120, 400)})
    table["pulse"], table["pressure"] = rng.integers(60, 140, (2, 400))
    table["ward"] = rng.choice(["<b>east</b>", "north", "west", "south & annex"], 400)
    table["blood"] = rng.choice(["A", "B", "AB", "O"], 400)
    table["smoker"] = rng.choice(["no", "yes", "?"], 400)
    table["ill"] = np.where(rng.random(400) < 0.1, "yes", "no")
    table["cost"] = 100 * rng.integers(200, 900, 400)
    return table


def rows_shown(report, title):
    rows = re.findall(r"<tr>(.*?)</tr>", report.read_text(encoding="utf-8"), re.DOTALL)
    cells = (re.findall(r"<t[dh][^>]*>([^<]*)</t[dh]>", row) for row in rows)
    return [list(map(html.unescape, row[1:])) for row in cells if row and row[0].startswith(title)]


@pytest.mark.parametrize(
    ("task", "target"), [("classification", "ill"), ("binary", "ill"), ("regression", "cost")]
)
def test_eight_captured_rows_are_shown_as_the_file_has_them(
    patients, command, tmp_path, task, target
):
    file, run = tmp_path / "patients.csv", tmp_path / "run"
    patients.to_csv(file, index=False)
    data = "--dataset", file, "--set", f"dataset.target={target}", "--task", task
    command("federate", *data, "--rounds", 2, "--max-examples", 8, "--capture", 2, "--out", run)
    printed = command("invert", run)

    in_file = patients[[*patients.columns.drop(target), target]].replace("?", "(missing)")
    private, rebuilt = (rows_shown(run / "report.html", title) for title in ("Private", "Rebuilt"))
    assert len(private) == 8
    for true, own in zip(private, rebuilt, strict=True):
        assert true in in_file.astype(str).to_numpy().tolist()
        assert all(
            a == b or float(a) == pytest.approx(float(b), rel=1e-3)
            for a, b in zip(own, true, strict=True)
        )
    assert re.search(r"100\.0% \([1-5]\d\.\d%\)", printed)


def test_naming_the_commonest_class_is_no_leak_of_labels(patients, tmp_path):
    class Blind(attacks.Attack):
        def run(self, observation, budget, seed):
            rows = observation.inputs.placeholder(observation.inputs.count)
            return attacks.Reconstruction(rows, torch.zeros(len(rows), dtype=torch.long), "", 1.0)

    dataset = {"name": patients, "target": "ill"}
    config = FederationConfig(dataset=dataset, clients=2, rounds=1, capture={"rounds": [1]})
    (result,) = scenarios.audit(scenarios.federate(config, tmp_path), method=Blind())
    labels = result["audits"]["labels"]
    assert labels["baseline"] == pytest.approx((patients.ill == "no").mean(), abs=0.02)
    assert not labels["broken"]


def test_a_saved_message_replays_under_the_loss_that_was_used(patients, tmp_path):
    dataset = {"name": patients, "target": "cost"}
    settings = {"clients": 2, "rounds": 1, "max_examples": 4, "capture": {"rounds": [1]}}
    run = scenarios.federate(
        FederationConfig(dataset=dataset, task="regression", **settings), tmp_path
    )
    observation = Observation.load(run.observations()[0])
    found = attacks.invert(observation)
    assert found.mismatch < 1e-6
    rebuilt = observation.inputs.decode(found.inputs).round()
    true = rebuilt.merge(patients, on=["age", "weight", "ward", "blood"], how="left")
    assert found.labels.tolist() == pytest.approx(true.cost.tolist(), rel=1e-3)
