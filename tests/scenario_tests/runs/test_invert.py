"""`metamonkey invert` on the user's own model, images and checkpoints, and `audit` behind it."""

import copy
import dataclasses
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import attacks
import scenarios
from harness import ImageInput, LocalTraining, Observation
from scenarios.audits.threat import threat_model
from scenarios.cli import main
from scenarios.victims.config import VictimsConfig
from scenarios.victims.observe import observe_victims

NET = """
from torch import nn

def build(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 100), nn.ReLU(), nn.Linear(100, classes))
"""


@pytest.fixture
def own(tmp_path):
    """A model file and its weights for 4 classes, and ten images in two class folders."""
    (tmp_path / "net.py").write_text(NET)
    model = runpy.run_path(str(tmp_path / "net.py"))["build"](4)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    for name in ("cat", "dög"):
        (tmp_path / "my images" / name).mkdir(parents=True)
        for index in range(5):
            pixels = torch.randint(256, (6, 8, 3), dtype=torch.uint8).numpy()
            Image.fromarray(pixels).save(tmp_path / "my images" / name / f"{index}.PNG")
    flags = "--model", f"{tmp_path / 'net.py'}:build", "--weights", tmp_path / "w.safetensors"
    return model, flags, tmp_path / "my images"


@pytest.fixture
def run(tmp_path):
    config = VictimsConfig(dataset="digits", model="mlp", victims=3, examples=2)
    return observe_victims(config, tmp_path / "run")


def results(path):
    folders = scenarios.RunFolder(path).attacks()
    return [json.loads((folder / "result.json").read_text()) for folder in folders]


def test_own_model_weights_and_class_folders(own, command, refused, tmp_path):
    _, flags, images = own
    out, normalisation = tmp_path / "out", ("--mean", "0.4,0.5,0.6", "--std", 0.2)
    names = "--set", 'class_names=["a", "dög", "b", "cat"]'
    printed = command(
        "invert", *flags, "--images", images, "--examples", 4, *normalisation, *names, "--out", out
    )
    (result,) = results(out)
    assert result["scores"]["least_leaked_psnr"] > 60
    assert [result["scores"][key] for key in ("identified", "pool_size")] == [1, 6]
    assert set(load_file(out / "truth" / "victim-0000.safetensors")["labels"].tolist()) <= {1, 3}
    assert "120.0" in printed

    assert "--model file.py:factory" in refused("invert", out, "--seed", 1)
    command("invert", out, "--seed", 1, *flags[:2])
    assert "victim-0000 (seed 1)" in (out / "report.html").read_text(encoding="utf-8")


def test_loose_grey_images_of_any_size(own, command, tmp_path):
    (tmp_path / "loose").mkdir()
    Image.effect_noise((50, 31), 60).save(tmp_path / "loose" / "a.jpg")
    (tmp_path / "loose" / ".DS_Store").touch()
    images = "--images", tmp_path / "loose", "--shape", "3x6x8"
    command("invert", *own[1], *images, "--out", tmp_path / "out")
    (result,) = results(tmp_path / "out")
    assert result["scores"]["psnr"] > 60
    assert "the class that the model predicts" in result["threat_model"][-1]
    assert "mid-grey" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_two_checkpoints_of_someone_elses_training(own, command, tmp_path):
    model, flags, _ = own
    images, labels = torch.rand(4, 3, 6, 8), torch.tensor([3, 0, 0, 2])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in (slice(2), slice(2, 4)):
        optimizer.zero_grad()
        cross_entropy(model(images[batch] - 0.5), labels[batch]).backward()
        optimizer.step()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "after.pt")
    described = "--shape", "3,6,8", "--examples", 4, "--mean", 0.5, "--lr", 0.05, "--batch-size", 2
    command("invert", *flags, "--after", tmp_path / "after.pt", *described, "--out", tmp_path / "o")
    (folder,) = scenarios.RunFolder(tmp_path / "o").attacks()
    found = load_file(folder / "reconstruction.safetensors")
    assert torch.cdist(images.flatten(1), found["inputs"].flatten(1)).amin(1).max() < 0.01
    assert sorted(found["labels"].tolist()) == [0, 0, 2, 3]
    assert results(tmp_path / "o")[0]["scores"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--images IMAGES --shape 1x6x8", "fails on images of shape 1x6x8"),
        ("--images IMAGES --shape 32", "channels, height and width"),
        ("--images IMAGES --examples 11", "need 11"),
        ("--images IMAGES --dataset digits", "does not go with images"),
        ("--images IMAGES --mean 1,2", "2 values for 3 channels"),
        ("--images IMAGES --std 0", "std"),
        ("--images IMAGES --set labels=1", "already give them"),
        ("--images IMAGES --naive", "dense and undefended"),
        ("--images IMAGES --device abacus", "device"),
        ("--images CATS --set labels=4", "label 4, and the model has 4 classes"),
        ("--images nowhere", "does not exist"),
        ("--shape 3x6x8", "applies only to images"),
        ("--after WEIGHTS", "shape: this setting is required"),
        ("--after WEIGHTS --shape 3x6x8", "the same weights"),
        ("--after WEIGHTS --shape 3x6x8 --images IMAGES", "does not apply to two checkpoints"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(own, refused, tmp_path, arguments, cause):
    _, flags, images = own
    paths = {"IMAGES": images, "CATS": images / "cat", "WEIGHTS": flags[-1]}
    words = [paths.get(word, word) for word in arguments.split()]
    assert cause in refused("invert", *flags, *words, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_ctrl_c_stores_the_best_so_far_and_the_rest_resumes(run, monkeypatch):
    real, calls = attacks.invert, []

    def interrupted_once(observation, **settings):
        calls.append(observation)
        found = real(observation, **settings)
        return dataclasses.replace(found, details={"interrupted": len(calls) == 2})

    monkeypatch.setattr(attacks, "invert", interrupted_once)
    with pytest.raises(SystemExit, match="130"):
        main(["invert", str(run.path)])
    assert [r["details"]["interrupted"] for r in results(run.path)] == [False, True]
    assert "best so far" in (run.path / "report.html").read_text(encoding="utf-8")

    first = scenarios.audit(run)
    assert (len(first), len(calls)) == (3, 4)
    record = run.attacks()[0] / "result.json"
    record.write_text(json.dumps(first[0] | {"scores": None}))
    assert scenarios.audit(run) == first
    assert len(calls) == 4

    one, other, _ = run.observations()
    one.write_bytes(other.read_bytes())
    scenarios.audit(run)
    assert len(calls) == 5


def test_the_naive_attack_stands_beside_the_one_that_knows_the_channel(
    command, monkeypatch, tmp_path
):
    real, seen = attacks.invert, []
    monkeypatch.setattr(attacks, "invert", lambda o, **k: seen.append(o) or real(o, **k))
    channel = "--dataset", "digits", "--compressor", "topk", "--naive"
    command("invert", *channel, "--seconds", 0.1, "--out", tmp_path)
    assert [observation.channel.compressor.lossless for observation in seen] == [False, True]
    torch.testing.assert_close(seen[0].update, seen[1].update, rtol=0, atol=0)
    assert "victim-0000 (naive)" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_pool_is_bounded_and_never_holds_a_victim(own, run, tmp_path):
    assert len(load_file(run.path / "truth" / "victim-0000.safetensors")["public/pool"]) <= 500
    cats = own[2] / "cat"
    (cats / "copy.png").write_bytes((cats / "0.PNG").read_bytes())
    out = observe_victims(VictimsConfig(images=cats), tmp_path / "out").path
    assert len(load_file(out / "truth" / "victim-0000.safetensors")["public/pool"]) == 4


def test_the_threat_model_says_when_a_replay_is_approximate(own):
    def text(optimizer):
        training = LocalTraining(optimizer={"optimizer": optimizer})
        after = copy.deepcopy(own[0])
        observation = Observation.from_weights(own[0], after, ImageInput((3, 6, 8)), training)
        return " ".join(threat_model(observation))

    assert "approximate" in text("adamw_8bit")
    assert "approximate" not in text("adamw")


def test_the_script_runs_with_no_data(tmp_path, capsys):
    script = runpy.run_path(str(Path(scenarios.__file__).with_name("inversion.py")))
    script["main"](tmp_path, seconds=2)
    printed = capsys.readouterr().out
    assert float(re.search(r"mlp: ([\d.]+) dB", printed)[1]) > 25
    assert "on a generated graph: 100% of nodes exact" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cnn.png", "gat.png", "mlp.png"]
