"""Meta-training from settings to a run folder and its report."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy import stats

import meta
import scenarios
from harness.core.errors import InputError, RunError
from harness.core.storage import read_json
from scenarios.fewshot.algorithms import ALGORITHMS
from scenarios.fewshot.config import MamlConfig
from scenarios.fewshot.experiment import Experiment, mean_and_interval
from scenarios.fewshot.run import meta_train
from scenarios.reports.maml_section import maml_section
from scenarios.runs.folder import RunFolder

BRIEF = {
    "iterations": 6,
    "evaluate_every": 2,
    "meta_batch": 2,
    "validation_tasks": 8,
    "test_tasks": 8,
    "curve_steps": 0,
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Nine classes, each a pattern of its own under noise."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for label in range(9):
        (folder / str(label)).mkdir()
        pattern = rng.integers(200, size=(8, 8))
        for index in range(5):
            pixels = (pattern + rng.integers(56, size=(8, 8))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / str(label) / f"{index}.png")
    return folder


def on_pictures(folder, **settings):
    dataset = {"name": folder, "size": 8, "turn": True}
    return MamlConfig(dataset=dataset, model={"widths": [8, 8]}, ways=3, **BRIEF | settings)


def results_of(run):
    return read_json(run.path / "results.json")


def interrupt(monkeypatch, config, out, iteration):
    sample = Experiment.sample

    def failing(self, split, count, index):
        if split == "train" and index == iteration:
            raise KeyboardInterrupt
        return sample(self, split, count, index)

    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "sample", failing)
        with pytest.raises(KeyboardInterrupt):
            meta_train(config, out)
    return RunFolder(out)


def test_the_command_learns_sinusoids_and_reports_it(command, tmp_path):
    settings = ("--set", "evaluate_every=100", "--set", "test_tasks=200")
    printed = command("maml", "--iterations", 300, *settings, "--out", tmp_path)
    run = RunFolder(tmp_path)
    results = results_of(run)
    assert (run.kind, results["batch_norm"]) == ("maml", None)
    assert [row["round"] for row in run.rounds()] == [0, 100, 200, 300]
    # Predicting the mean wave, the best that ignores the support set, scores about 3.
    assert results["test"]["loss"] < 2.2 < results["adaptation"][0]["loss"]
    assert f"{results['test']['loss']:.3f} ± {results['test']['loss_ci95']:.3f}" in printed
    fit = {name: np.array(values) for name, values in results["fit"].items()}
    before, after = (np.square(fit[name] - fit["truth"]).mean() for name in ("before", "after"))
    assert after < before
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("data:image/png") == 3


@pytest.mark.parametrize("name", list(ALGORITHMS))
def test_every_algorithm_trains_and_classifies_unseen_classes(name, pictures, tmp_path):
    config = on_pictures(pictures, algorithm=name, iterations=2)
    run = meta_train(config, tmp_path)
    results = results_of(run)
    assert results["test"]["accuracy"] > 0.6
    assert results["batch_norm"] == "inductive"
    assert run.rounds()[0]["loss"] != run.rounds()[1]["loss"]
    assert MamlConfig(**run.settings) == config


def test_every_learner_of_meta_has_a_name(pictures):
    exported = (getattr(meta, name) for name in meta.__all__)
    learners = {x for x in exported if isinstance(x, type) and issubclass(x, meta.MetaLearner)}
    named = {name: Experiment(on_pictures(pictures, algorithm=name)).learner for name in ALGORITHMS}
    assert {type(learner) for learner in named.values()} == learners - {meta.MetaLearner}
    assert (named["maml"].first_order, named["fomaml"].first_order) == (False, True)


@pytest.mark.parametrize("name", ["Adadelta", "Adamax", "ASGD", "NAdam"])
def test_the_inner_setting_names_an_optimizer(name):
    experiment = Experiment(MamlConfig(inner=name.lower()))
    assert experiment.learner.inner is getattr(meta.optim, name)
    assert experiment.learner.backward(*experiment.sample("train", 2, 0)).isfinite()


@pytest.mark.parametrize("stop", [1, 4])
def test_a_resumed_run_equals_an_unbroken_one(stop, pictures, tmp_path, monkeypatch, command):
    config = on_pictures(pictures, algorithm="maml++", steps=2, batch_norm="running", seed=3)
    whole = meta_train(config, tmp_path / "whole")
    broken = interrupt(monkeypatch, config, tmp_path / "broken", stop)
    assert not (broken.path / "results.json").exists()
    command("maml", "--resume", "--out", broken.path)
    checkpoint = "checkpoint/training.safetensors"
    for file in ("model.safetensors", checkpoint, "rounds.jsonl", "results.json"):
        assert (broken.path / file).read_bytes() == (whole.path / file).read_bytes(), file
    assert results_of(whole)["batch_norm"] == "running"


def test_an_unfinished_run_says_so_and_keeps_its_settings(tmp_path, monkeypatch, refused):
    section = maml_section(interrupt(monkeypatch, MamlConfig(**BRIEF), tmp_path, 4))
    assert "Unfinished: 2 of 6 iterations" in section["notes"][-1]
    assert (section["table"].rows, len(section["charts"])) == ([], 1)
    assert "already holds a run" in refused("maml", "--out", tmp_path)
    assert "iterations was 6" in refused("maml", "--out", tmp_path, "--resume", "--iterations", 9)


def test_validation_alone_chooses_the_weights_that_are_kept_and_tested(tmp_path, monkeypatch):
    evaluate, states, splits = Experiment.evaluate, [], []

    def rigged(self, split, count, steps):
        states.append({name: x.clone() for name, x in self.learner.state_dict().items()})
        splits.append(split)
        scores = evaluate(self, split, count, steps)
        return scores | {"loss": 0.0} if len(splits) == 2 else scores

    monkeypatch.setattr(Experiment, "evaluate", rigged)
    run = meta_train(MamlConfig(**BRIEF), tmp_path)
    assert splits == ["validation"] * 4 + ["test"] * 2
    assert results_of(run)["validation"]["round"] == 2
    for kept in (load_file(tmp_path / "model.safetensors"), states[-1]):
        torch.testing.assert_close(kept, states[1], rtol=0, atol=0)
    assert not torch.equal(states[1]["model.1.weight"], states[3]["model.1.weight"])


def test_the_seed_decides_the_run_and_the_global_generator_is_left_alone(tmp_path):
    def weights(seed):
        meta_train(MamlConfig(**BRIEF, seed=seed), tmp_path, overwrite=True)
        return (tmp_path / "model.safetensors").read_bytes()

    state = torch.get_rng_state()
    first = weights(0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert weights(0) == first != weights(1)


def test_the_interval_is_students():
    values = torch.tensor([0.2, 1.0, 0.6, 0.8, 0.8], dtype=torch.float64)
    mean, half = mean_and_interval(values)
    expected = stats.ttest_1samp(values.numpy(), 0).confidence_interval(0.95)
    assert (mean - half, mean + half) == pytest.approx(tuple(expected))
    assert mean_and_interval(torch.tensor([1.0, torch.inf])) == (None, None)


def test_divergence_stops_the_run_with_a_remedy(tmp_path):
    with pytest.raises(RunError, match=r"diverged.*Lower inner_lr"):
        meta_train(MamlConfig(**BRIEF, inner_lr=1e6, steps=5), tmp_path)
    assert RunFolder(tmp_path).rounds()[0]["loss"] is None


def test_a_dataset_brings_defaults_that_any_setting_overrides():
    config = MamlConfig(dataset="Omniglot", shots=5, model={"widths": [8]})
    assert (config.ways, config.shots, config.batch_norm) == (5, 5, "inductive")
    assert config.model_dump()["model"]["name"] == "conv4"
    assert MamlConfig(dataset="omniglot", algorithm="imaml").inner_lr < config.inner_lr
    assert MamlConfig(dataset="omniglot", model="mlp").batch_norm is None
    assert [MamlConfig(algorithm="reptile", **given).steps for given in ({}, {"steps": 2})] == [
        5,
        2,
    ]
    with pytest.raises(InputError, match=r"ways: .* need a number of classes"):
        MamlConfig(dataset="omniglot", ways=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ways 5", "ways: the tasks of 'sinusoids' have no classes"),
        ("--dataset omniglot --ways 1", "ways: must be greater than or equal to 2"),
        ("--dataset omniglut", "Did you mean 'omniglot'?"),
        ("--dataset no/such/folder", "does not exist"),
        ("--algorithm reptil", "Did you mean 'reptile'?"),
        ("--set algorithm.strength=2", "algorithm.strength: no such setting"),
        ("--algorithm anil --set algorithm.head=tail", "head='tail' names no trainable"),
        ("--batch-norm inductive", "the model has no BatchNorm"),
        ("--model conv4", "'conv4' takes images"),
        ("--inner-lr nan", "inner_lr: must be a finite number"),
        ("--set test_tasks=1", "test_tasks: must be greater"),
        ("--set metabatch=1", "Did you mean 'meta_batch'?"),
        ("--device abacus", "device: 'abacus' cannot be used"),
    ],
)
def test_bad_settings_are_refused_before_a_folder_is_made(arguments, message, refused, tmp_path):
    assert message in refused("maml", *arguments.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_resume_needs_a_folder_with_a_run(refused, tmp_path):
    assert str(tmp_path) in refused("maml", "--resume", "--out", tmp_path)
    assert "--resume needs --out" in refused("maml", "--resume")


def test_the_script_trains_and_tests(pictures, capsys):
    main = runpy.run_path(str(Path(scenarios.__file__).with_name("maml.py")))["main"]

    def scores(*arguments):
        main([*map(str, arguments), "--test-tasks", "20"])
        lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
        return {name: float(rest.split()[0]) for name, rest in lines if name.startswith("Test")}

    waves = scores("--iterations", 100)
    assert waves["Test loss after adaptation"] < waves["Test loss before adaptation"]
    images = scores("--dataset", pictures, "--ways", 2, "--iterations", 1)
    assert images["Test accuracy after adaptation"] > 0.8
    nodes = scores("--dataset", "generated-graph", "--iterations", 1)
    assert nodes["Test accuracy after adaptation"] > 0.6 > nodes["Test accuracy before adaptation"]
