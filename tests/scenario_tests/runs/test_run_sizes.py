"""A run that is too large is refused by its setting, before anything is written."""

import pytest

CHECKPOINTS = "invert --model cnn --weights before.pt --after after.pt"


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("federate --threads 100000000000", "threads:"),
        ("federate --clients 100000000000", "clients:"),
        ("federate --rounds 100000000000", "rounds:"),
        (
            "federate --clients 1000 --strategy fedmedian --model mlp --set model.widths=[20000]",
            "clients_per_round",
        ),
        ("federate --dataset photos --set dataset.size=100000", "dataset.size:"),
        ("federate --dataset omniglot --set dataset.size=100000", "dataset.size:"),
        ("federate --dataset generated-graph --set dataset.size=1000000000", "dataset.size:"),
        ("maml --dataset omniglot --set dataset.size=100000", "dataset.size"),
        ("invert --set dataset.size=100000", "dataset.size:"),
        ("invert --dataset digits --examples 1000000", "--examples"),
        ("invert --dataset digits --victims 1000000", "--victims"),
        (
            "invert --dataset digits --victims 300 --model mlp --set model.widths=[20000]",
            "victims:",
        ),
        ("invert --dataset generated-graph --examples 1000000", "examples:"),
        ("invert --dataset generated-graph --victims 1000000", "victims:"),
        ("invert --images . --shape 3x100000x100000", "--shape"),
        (f"{CHECKPOINTS} --shape 3x100000x100000", "--shape"),
        (f"{CHECKPOINTS} --shape 3x32x32 --examples 1000000", "--examples"),
        ("study study.toml --jobs 100000000000", "--jobs"),
    ],
)
def test_too_large(line, setting, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "1")
    (tmp_path / "study.toml").write_text("grid.seed = [0, 1, 2]")
    assert setting in refused(*line.split(), "--out", "run")
    assert not (tmp_path / "run").exists()
