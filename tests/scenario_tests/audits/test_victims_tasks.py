"""`invert` under other tasks, and on images of more than 8 bits."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file


@pytest.fixture
def folder(tmp_path):
    """Two classes of 12-bit images, saved in 16."""
    rng = np.random.default_rng(0)
    for name in ("a/0", "a/1", "b/0", "b/1"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(4096, size=(8, 8), dtype=np.uint16)
        pixels[0, 0] = 4095
        Image.fromarray(pixels).save(tmp_path / "images" / f"{name}.png")
    return tmp_path / "images"


def invert(command, images, *arguments):
    out = images.with_name("out")
    settings = "--model", "mlp", "--set", "white=4095", "--seconds", 2
    command("invert", "--images", images, *settings, *arguments, "--out", out)
    (file,) = out.glob("attacks/*/result.json")
    return out, json.loads(file.read_text())


def test_white_scales_the_images_and_one_logit_takes_two_classes(folder, command, refused):
    assert "white, with --images" in refused("invert", "--images", folder)
    out, result = invert(command, folder, "--task", "binary")
    assert load_file(out / "truth" / "victim-0000.safetensors")["inputs"].max() == 1
    assert result["scores"]["psnr"] > 60
    assert "The client's loss is that of the task binary." in result["threat_model"]


def test_real_targets_are_rebuilt_and_shown(folder, command, refused):
    loose = "--images", folder / "a", "--set", "white=4095"
    assert "this task needs them" in refused("invert", *loose, "--task", "regression")
    out, result = invert(command, folder / "a", "--task", "regression", "--set", "labels=-2.5")
    assert result["scores"]["target_error"] < 0.01
    assert "not_applicable" in result["audits"]["labels"]
    assert "Private: -2.5" in (out / "report.html").read_text(encoding="utf-8")


def test_ages_are_not_taken_for_classes_without_a_word(command, tmp_path, recwarn):
    pixels = np.random.default_rng(0).random((450, 4, 4))
    np.savez(tmp_path / "faces.npz", x=pixels, y=np.arange(450) % 90)
    arguments = "invert", "--dataset", tmp_path / "faces.npz", "--model", "mlp", "--out"
    command(*arguments, tmp_path / "named", "--task", "classification")
    assert not any("90 classes" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="taken for 90 classes"):
        command(*arguments, tmp_path / "assumed")
