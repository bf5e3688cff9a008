"""Files of each format. They are never regenerated: every later version must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import attacks
import harness
import scenarios
from harness import Observation, PayloadError, build_compressor
from harness.channel.payload import to_bytes

FIXTURES = Path(__file__).with_name("fixtures") / "format-1"


@pytest.fixture
def run(tmp_path):
    return scenarios.RunFolder(shutil.copytree(FIXTURES / "run", tmp_path / "run"))


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("payloads/*")), ids=lambda file: file.stem)
def test_a_payload_gives_the_tensors_that_it_gave(file):
    expected = load_file(FIXTURES / "decompressed.safetensors")
    options = json.loads((FIXTURES / "compressors.json").read_text())[file.stem]
    found = build_compressor(file.stem, **options).decompress(file)
    torch.testing.assert_close(
        found, {name: expected[f"{file.stem}/{name}"] for name in ("w", "n")}
    )


def test_an_observation_that_names_its_base_replays_on_that_base():
    folder = FIXTURES.with_name("format-2")
    seen = Observation.load(folder / "observation.safetensors", base=folder / "base")
    truth = load_file(folder / "truth.safetensors")
    replayed = seen.replay(harness.TextExamples(truth["inputs"], truth["labels"]))
    torch.testing.assert_close(replayed, seen.update, atol=1e-6, rtol=1e-3)


def test_an_observation_can_be_attacked():
    observation = Observation.load(FIXTURES / "observation.safetensors")
    truth = load_file(FIXTURES / "observation-truth.safetensors")
    found = attacks.invert(observation)
    assert found.labels.tolist() == truth["labels"].tolist()
    torch.testing.assert_close(found.inputs, truth["inputs"], atol=1e-3, rtol=0)


def test_a_run_opens_whole(run, command):
    assert [row["round"] for row in run.rounds()] == [1, 2]
    assert Observation.load(run.observations()[0]).channel.error_feedback
    command("report", run.path)
    assert "Private: " in (run.path / "report.html").read_text(encoding="utf-8")
    command("invert", run.path, "--seconds", 0.1, "--seed", 1)
    assert len(run.attacks()) == 2


def test_a_run_resumes(run, command):
    command("federate", "--resume", "--rounds", 3, "--out", run.path)
    expected = load_file(FIXTURES / "model-after-round-3.safetensors")
    torch.testing.assert_close(load_file(run.path / "model.safetensors"), expected)


def test_a_newer_format_is_refused_by_name(run, refused):
    config = json.loads((run.path / "config.json").read_text())
    (run.path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    assert "format_version 2" in refused("report", run.path)
    assert "format_version 2" in refused("federate", "--overwrite", "--out", run.path)
    with pytest.raises(PayloadError, match="format_version 2"):
        build_compressor("dense").decompress(to_bytes({"w": torch.ones(1)}, format_version=2))


def test_a_submodule_that_the_released_manual_imports_is_kept():
    from harness.training.examples import ImageExamples

    assert ImageExamples is harness.ImageExamples
