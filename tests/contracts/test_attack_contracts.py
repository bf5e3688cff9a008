"""Every built-in attack, modality and audit keeps its contract, and a broken one is told which."""

import dataclasses
import random

import pytest
import torch

import attacks
from attacks import ATTACKS, AUDITS, MODALITIES, Finding, Reconstruction
from attacks.contracts import check_attack, check_audit, check_modality
from harness import Observation
from scenarios.runs.captures import load_truth
from scenarios.victims.config import VictimsConfig
from scenarios.victims.observe import observe_victims

Images = MODALITIES["images"]
OF_IMAGES = ("closed-form", "spear", "matching", "dlg", "idlg", "inverting-gradients", "sme")


def messages(folder, **settings):
    run = observe_victims(VictimsConfig(victims=2, **settings), folder)
    return Observation.load(run.observations()[0]), *(
        load_truth(run, file.stem)[0] for file in run.observations()
    )


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    model = {"name": "mlp", "widths": [100]}
    return messages(tmp_path_factory.mktemp("images"), dataset="digits", model=model, examples=4)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return messages(tmp_path_factory.mktemp("graph"), dataset="generated-graph", examples=3)


@pytest.mark.parametrize("name", [*OF_IMAGES, "see-through"])
def test_image_attacks(name, images):
    short = {"iterations": 2} if "iterations" in ATTACKS[name].model_fields else {}
    check_attack(ATTACKS.build(name, **short), images[0])


@pytest.mark.parametrize("name", ["graph-recovery", "graph-matching"])
def test_graph_attacks(name, graph):
    check_attack(ATTACKS.build(name, work=0.02), graph[0])


@pytest.mark.parametrize("name", ["images", "graph"])
def test_modalities(name, request):
    check_modality(MODALITIES.build(name), *request.getfixturevalue(name)[:2])


@pytest.mark.parametrize("name", ["content", "labels"])
def test_audits(name, images):
    check_audit(AUDITS.build(name), *images, classes=10)


def grey(count=4, **changes):
    found = Reconstruction(torch.full((count, 1, 8, 8), 0.5), torch.zeros(count).long(), "grey", 1)
    return dataclasses.replace(found, **changes)


@pytest.mark.parametrize(
    ("run", "promise"),
    [
        (lambda seen: grey(3), "all 4 examples"),
        (lambda seen: grey(details={"loss": torch.ones(1)}), "JSON"),
        (lambda seen: grey(inputs=grey().inputs * random.random()), "one seed"),
        (lambda seen: [next(iter(seen.update.values())).mul_(2), grey()][1], "left as it is"),
    ],
)
def test_a_broken_attack(run, promise, images):
    class Broken(attacks.Attack):
        def run(self, observation, budget, seed):
            return run(observation)

    with pytest.raises(AssertionError, match=promise):
        check_attack(Broken(), dataclasses.replace(images[0]))


class Unmatched(Images):
    def score(self, found, truth):
        error = float((found.inputs - truth["inputs"]).abs().mean())
        return super().score(found, truth) | {"psnr": 100 * (1 - error)}


@pytest.mark.parametrize(
    ("base", "members", "promise"),
    [
        (attacks.Modality, {}, "must say why"),
        (Unmatched, {}, "order"),
        (Images, {"leakage": attacks.Leakage("psnr", "worst", "ssim")}, "hold 'worst'"),
        (Images, {"is_broken": lambda *_: False}, "exact reconstruction"),
        (Images, {"leaks": lambda *_: True}, "zeros"),
    ],
)
def test_a_broken_modality(base, members, promise, images):
    with pytest.raises(AssertionError, match=promise):
        check_modality(type("Broken", (base,), members)(), *images[:2])


@pytest.mark.parametrize(
    ("finding", "promise"),
    [
        (lambda: Finding(1.0, 0.5, True), "Another client"),
        (lambda: Finding(0.5, 0.5, False), "gives the answer away"),
        (lambda: Finding(float("nan"), 0.5, True), "finite"),
        (lambda: Finding(1 + random.random(), 0.5, True), "One seed"),
    ],
)
def test_a_broken_audit(finding, promise, images):
    class Broken(attacks.Audit):
        def score(self, case):
            return finding()

    with pytest.raises(AssertionError, match=promise):
        check_audit(Broken(), *images, classes=10)
