"""Train, capture, attack and report, through the command line."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import attacks
import scenarios
from harness import FederationConfig, Observation
from harness.modalities.images.examples import ImageExamples

QUICK_ATTACK = ("--method", "matching", "--set", "method.iterations=150")


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    config = FederationConfig(
        clients=3,
        rounds=2,
        rate_decay=0.5,
        max_examples=2,
        training={"batch_size": 1, "optimizer": {"learning_rate": 0.01}},
        capture={"rounds": [2], "clients": [1]},
    )
    return scenarios.federate(config, tmp_path_factory.mktemp("captured")).path


@pytest.fixture
def run(captured, tmp_path):
    return scenarios.RunFolder(shutil.copytree(captured, tmp_path / "run"))


def test_digits_reach_90_percent(command, tmp_path):
    command("federate", "--dataset", "digits", "--clients", 10, "--rounds", 20, "--out", tmp_path)
    rounds = scenarios.RunFolder(tmp_path).rounds()
    assert [row["round"] for row in rounds] == list(range(1, 21))
    assert rounds[-1]["accuracy"] >= 0.9


def test_one_seed_gives_identical_weights_and_leaves_the_global_generator_alone(tmp_path):
    def weights(name, seed):
        config = FederationConfig(
            clients=4, clients_per_round=2, rounds=2, max_examples=8, seed=seed
        )
        return (scenarios.federate(config, tmp_path / name).path / "model.safetensors").read_bytes()

    state = torch.get_rng_state()
    first = weights("a", 1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    assert first == weights("b", 1) != weights("c", 2)


def test_bytes_up_is_the_size_of_what_was_sent(tmp_path):
    sizes = {}
    for compressor in ("dense", "topk"):
        capture = {"rounds": [1], "count": 2}
        config = FederationConfig(
            clients=2, rounds=1, max_examples=4, compressor=compressor, capture=capture
        )
        run = scenarios.federate(config, tmp_path / compressor)
        sizes[compressor] = run.rounds()[0]["bytes_up"]
        assert sizes[compressor] == sum(
            len(Observation.load(f).payload) for f in run.observations()
        )
    assert sizes["topk"] < sizes["dense"] / 10


def test_the_truth_replays_to_the_captured_message(run):
    (file,) = run.observations()
    observation, truth = Observation.load(file), load_file(run.path / "truth" / file.name)
    examples = ImageExamples(truth["inputs"], truth["labels"], observation.inputs)
    assert observation.training.optimizer.learning_rate == 0.005
    replayed = observation.training.replay(observation.model, examples)
    torch.testing.assert_close(replayed, observation.update, atol=1e-6, rtol=1e-4)


def test_an_observation_is_attacked_without_the_truth(run, command):
    (file,) = run.observations()
    truth = load_file(run.path / "truth" / file.name)
    shutil.rmtree(run.path / "truth")
    assert "n/a" in command("invert", run.path, *QUICK_ATTACK)
    stored = load_file(run.attacks()[0] / "reconstruction.safetensors")
    found = attacks.Reconstruction(stored["inputs"], stored["labels"], "matching", 0.0)
    scores = attacks.score_images(
        found, truth["inputs"], truth["labels"], mean_image=truth["public/mean_image"]
    )
    assert scores["label_accuracy"] == 1
    assert scores["psnr"] > scores["baseline_psnr"] + 6


def test_one_observation_file_is_enough(run, command, tmp_path):
    file = shutil.move(run.observations()[0], tmp_path / "sent.safetensors")
    shutil.rmtree(run.path)
    command("invert", file, "--seconds", 0.2, "--out", tmp_path / "elsewhere")
    (folder,) = scenarios.RunFolder(tmp_path / "elsewhere").attacks()
    assert json.loads((folder / "result.json").read_text())["observation"] == "sent"


def test_the_report_stands_alone_and_keeps_names_as_text(command, tmp_path):
    for name in ("<img onerror=x>", "b & [bold]c"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(5):
            Image.effect_noise((8, 8), 60).save(tmp_path / "data" / name / f"{index}.png")
    out = tmp_path / "run"
    small = "--clients", 1, "--rounds", 1, "--capture", 1
    command("federate", "--dataset", tmp_path / "data", *small, "--out", out)
    command("invert", out, "--seconds", 0.2)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;img onerror=x&gt;" in page
    assert "<img onerror" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    for part in ("Threat model", "baseline", "Accuracy by round", "Bytes sent"):
        assert part in page


def test_cifar_images_leak_from_an_untrained_cnn(command, public_data, tmp_path):
    dataset = public_data("cifar10-jpeg")
    command("invert", "--dataset", dataset, "--victims", 4, *QUICK_ATTACK, "--out", tmp_path)
    folders = scenarios.RunFolder(tmp_path).attacks()
    scores = [json.loads((folder / "result.json").read_text())["scores"] for folder in folders]
    assert len(scores) == 4
    assert sum(score["psnr"] for score in scores) / 4 >= 20
    assert 11 < sum(score["baseline_psnr"] for score in scores) / 4 < 15
