"""From a federation's captured message to the membership section of its report."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import attacks
import scenarios
from harness import FederationConfig, Observation
from harness.privacy.epsilon import most_tpr
from scenarios.reports.membership_section import membership_table, roc_figure
from scenarios.runs.captures import load_question, load_truth

SKEWED = {"name": "dirichlet", "alpha": 0.1}


def captured(folder, overwrite=False, **settings):
    defaults = {"clients": 4, "rounds": 1, "capture": {"rounds": [1]}, "model": "mlp"}
    return scenarios.federate(FederationConfig(**defaults | settings), folder, overwrite=overwrite)


def findings(run):
    audit, found = attacks.AUDITS.build("membership"), []
    for file in run.observations():
        guess = audit.answer(Observation.load(file), load_question(run, file.stem), 0)
        truth = load_truth(run, file.stem)[0]
        found.append(audit.score(attacks.Case(truth, 10, attacks.Modality(), guess=guess)))
    return found


def test_the_question_is_stored_apart_from_its_answer_and_goes_with_its_run(tmp_path):
    run = captured(tmp_path, capture={"rounds": [1], "count": 2})
    names = [file.stem for file in run.observations()]
    assert sorted(file.stem for file in (tmp_path / "questions").iterdir()) == ["public", *names]
    question, truth = load_question(run, names[0]), load_truth(run, names[0])[0]
    parts = {f"{part}/{key}" for part in ("candidates", "public") for key in ("inputs", "labels")}
    assert question.keys() == parts
    assert not any(key.startswith("question") for key in truth)
    members = question["candidates/inputs"][truth["membership/is_member"]]
    assert (members.flatten(1)[:, None] == truth["inputs"].flatten(1)).all(2).any(1).all()

    run = captured(tmp_path, overwrite=True, max_examples=4)
    assert not (tmp_path / "questions").exists()
    assert load_question(run, names[0]) == {}


def test_pixels_are_stored_as_bytes(tmp_path):
    images = torch.randint(256, (400, 3, 16, 16), dtype=torch.uint8)
    np.savez(tmp_path / "set.npz", x=images.numpy(), y=np.arange(400) % 2)
    run = captured(tmp_path / "run", dataset=tmp_path / "set.npz")
    asked = load_question(run, name := run.observations()[0].stem)["candidates/inputs"]
    assert {image.numpy().tobytes() for image in asked} <= {
        image.numpy().tobytes() for image in images / 255
    }
    assert (run.path / "questions" / f"{name}.safetensors").stat().st_size < 1.1 * asked.numel()


def test_a_skewed_client_leaks_but_not_by_its_labels_alone(tmp_path):
    run = captured(tmp_path, partition=SKEWED, clients=10, max_examples=100)
    (found,) = findings(run)
    assert found.broken
    assert found.figure > 0.85
    name = run.observations()[0].stem
    truth, asked = load_truth(run, name)[0], load_question(run, name)["candidates/labels"]
    by_label = truth["labels"].bincount(minlength=10)[asked]
    is_member = truth["membership/is_member"]
    assert (by_label[is_member, None] - by_label[~is_member]).sign().sum() == 0


def test_noise_on_skewed_clients_is_chance(tmp_path):
    noise, capture = [{"name": "noise", "std": 100}], {"rounds": [1], "count": 4}
    found = findings(captured(tmp_path, partition=SKEWED, defences=noise, capture=capture))
    assert not any(own.broken for own in found)
    assert np.mean([own.figure for own in found]) == pytest.approx(0.5, abs=0.06)


def test_whole_graphs_with_features_on_their_edges(tmp_path):
    ring = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    graphs = [
        Data(torch.randn(4 + at % 3, 30), ring, torch.randn(4, 2), torch.tensor([at % 2]))
        for at in range(100)
    ]
    config = FederationConfig(dataset=graphs, clients=4, rounds=1, capture={"rounds": [1]})
    (found,) = findings(scenarios.federate(config, tmp_path))
    assert found.figure > 0.85


def test_a_sum_of_graphs_is_reported_with_its_edges_beside_chance_and_the_bound(tmp_path):
    dataset = {"name": "generated-graph", "labels": "all", "words": 800, "size": 1000, "classes": 4}
    capture = {"rounds": [1], "count": 2, "sum": True}
    (found,) = findings(
        captured(tmp_path, dataset=dataset, model="gat", clients=16, capture=capture)
    )
    assert found.figure > 0.9
    assert found.details["edges"]["members"] == found.details["edges"]["non_members"] > 30

    groups = {"Sums": [found] * 4, "None": []}
    nodes, edges, chance, bound = membership_table(groups, 1.0, 0.01).rows
    assert (nodes[0], edges[0], chance[-2:]) == ("Sums", "Sums: edges", ["0.500", "1.0%"])
    own = found.details["edges"]
    low, high = ((own["auc"] + end) / 2 for end in own["auc_interval"])
    assert edges[-2] == f"{own['auc']:.3f} ({low:.3f} to {high:.3f})"
    area = np.mean([most_tpr(1.0, 0.01, rate) for rate in np.linspace(0, 1, 5000)])
    assert bound[-2:] == [f"{area:.3f}", f"{np.e * 0.01 + 0.01:.1%}"]
    assert len(membership_table(groups, None, None).rows) == 3
    (axes,) = roc_figure(groups, 1.0, 0.01).axes
    assert (axes.get_xscale(), axes.get_yscale(), len(axes.lines)) == ("log", "log", 4)
