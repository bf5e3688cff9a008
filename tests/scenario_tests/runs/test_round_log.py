"""`rounds.jsonl` grows by a line a round, and survives an interruption at any point."""

from collections import Counter
from pathlib import Path

import pytest
from federations import TOP_K_WITH_FEEDBACK, tiny

import scenarios
from harness.core.storage import header_metadata, load_tensors, tensor_bytes
from scenarios.runs import rounds

MAML = {"meta_batch": 2, "validation_tasks": 2, "test_tasks": 2, "evaluate_every": 1}


def federate(count, out, **options):
    return scenarios.federate(tiny(rounds=count, **TOP_K_WITH_FEEDBACK), out, **options)


def meta_train(count, out, **options):
    return scenarios.meta_train(scenarios.MamlConfig(iterations=count, **MAML), out, **options)


def results(folder):
    return [(folder / name).read_bytes() for name in ("rounds.jsonl", "model.safetensors")]


def interrupted(train, out, kept, monkeypatch):
    """Stops at round 3, with the share `kept` of its line written."""
    append = rounds.append

    def tearing(path, text):
        if not text.startswith('{"round": 3'):
            return append(path, text)
        append(path, text[: round(kept * len(text))])
        raise OSError("The power failed.")

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "append", tearing)
        with pytest.raises(OSError, match="power"):
            train(4, out)


@pytest.mark.parametrize("kept", [0.5, 0.995, 1])
@pytest.mark.parametrize("train", [federate, meta_train])
def test_a_line_past_the_checkpoint_is_dropped(train, kept, tmp_path, monkeypatch):
    interrupted(train, tmp_path / "torn", kept, monkeypatch)
    assert scenarios.RunFolder(tmp_path / "torn").rounds()[-1]["round"] == (3 if kept > 0.9 else 2)
    resumed = train(4, tmp_path / "torn", resume=True)
    assert results(resumed.path) == results(train(4, tmp_path / "unbroken").path)


def test_a_maml_checkpoint_that_holds_every_row_resumes(tmp_path, monkeypatch):
    """As format 1 first wrote it: with no checksum, and before its last line."""
    interrupted(meta_train, tmp_path / "old", 0, monkeypatch)
    run, file = scenarios.RunFolder(tmp_path / "old"), "checkpoint/training.safetensors"
    tensors, _ = load_tensors(run.path / file, "maml checkpoint")
    header = header_metadata("maml checkpoint", {"rows": run.rounds()})
    (run.path / file).write_bytes(tensor_bytes(tensors, header))
    run.write_rounds(run.rounds()[:-1])
    meta_train(4, run.path, resume=True)
    assert results(run.path) == results(meta_train(4, tmp_path / "unbroken").path)


@pytest.mark.parametrize("train", [federate, meta_train])
def test_what_a_round_rewrites_does_not_grow(train, tmp_path, monkeypatch):
    written, write = Counter(), Path.write_bytes

    def counting(path, data):
        written[path.relative_to(tmp_path).parts[0]] += len(data)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", counting)
    for count in (10, 20, 30):
        train(count, tmp_path / str(count))
    assert written["30"] - written["20"] == pytest.approx(written["20"] - written["10"], abs=1000)
