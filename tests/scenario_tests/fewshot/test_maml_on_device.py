"""`metamonkey maml --device` gives the CPU's results, whatever the source of tasks."""

import itertools

import numpy as np
import pytest
from PIL import Image

from harness.core.storage import read_json

BRIEF = ["iterations=2", "meta_batch=2", "validation_tasks=3", "test_tasks=3", "curve_steps=0"]
IMAGES = ["ways=2", "dataset.size=8", "model.widths=[4, 4]", "test_queries=2", "queries=2"]
HELD_OUT = ["dataset.validation_classes=2", "dataset.test_classes=2"]
# A device draws dropout masks of its own.
NODES = ["model.dropout=0", "dataset.pretraining_epochs=[1]", "dataset.graph.size=140"]
RUNS = {
    "sinusoids": ("sinusoids", "maml", []),
    "omniglot": ("omniglot", "anil", IMAGES + HELD_OUT),
    "folder": ("omniglot-py/images_background/Latin", "proto-maml", IMAGES),
    "dense graph": ("generated-graph", "proto-maml", [*NODES, "dataset.graph.words=70"]),
    "sparse graph": ("generated-graph", "maml", [*NODES, "dataset.graph.words=700"]),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    alphabets = "images_background/Latin", "images_evaluation/Greek"
    for alphabet, character, drawer in itertools.product(alphabets, range(6), range(3)):
        folder = root / "omniglot-py" / alphabet / f"character{character}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(
            folder / f"{drawer}.png"
        )
    return root


@pytest.mark.parametrize(("dataset", "algorithm", "settings"), RUNS.values(), ids=RUNS)
def test_a_run_on_a_device_scores_as_on_the_cpu(
    device, dataset, algorithm, settings, data, command, tmp_path, monkeypatch
):
    monkeypatch.setattr("scenarios.reports.pages.write_report", lambda run: run.path)  # Slow.
    flags = ["--dataset", dataset, "--algorithm", algorithm, "--data", data]
    flags += [word for setting in BRIEF + settings for word in ("--set", setting)]
    losses = []
    for index, where in enumerate(["cpu", str(device)]):
        out = tmp_path / str(index)
        command("maml", *flags, "--device", where, "--out", out)
        results = read_json(out / "results.json")
        losses.append([part["test"]["loss"] for part in (results, results.get("baseline")) if part])
    assert read_json(out / "provenance.json")["device"] == str(device)
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
