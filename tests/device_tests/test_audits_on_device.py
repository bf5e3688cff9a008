"""Each audit on the device, beside the same on the CPU."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from captured import GRAPH, MLP
from federations import tiny
from language_models import sentences
from own_defences import Each
from torch import nn
from victims import examples_of, score, small_cnn

import attacks
import harness
import scenarios
from attacks.text import scoring
from harness.models.copying import copy_model
from scenarios.audits.epsilon import epsilon_check
from scenarios.runs.records import read_result

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:opacus")

ONE_STEP = harness.LocalTraining(optimizer={"learning_rate": 0.1}, batch_size=None)


@pytest.fixture
def audited(on_device, tmp_path):
    """Trains and audits in both places. The findings must agree, and the device's are returned."""

    def run(capture=None, method=None, **settings):
        settings = {"rounds": 1, "capture": {"rounds": [1]} | (capture or {})} | settings
        with on_device() as device:
            own = scenarios.federate(tiny(**settings, device=device), tmp_path / "device")
        with on_device():
            found = scenarios.audit(own, device=device, method=method)[-1]
        assert found["device"] == device
        # What the device stored, attacked on the CPU.
        expected = scenarios.audit(own, overwrite=True, method=method)[-1]
        assert expected["device"] == "cpu"
        for key in ("method", "caveats"):
            assert found[key] == expected[key]
        assert found["explanation"]["caveat"] == expected["explanation"]["caveat"]
        for name, finding in expected["audits"].items():
            assert found["audits"][name].get("broken") == finding.get("broken")
            if "figure" in finding and finding["figure"] < 60:  # Past 60 dB it measures rounding.
                assert found["audits"][name]["figure"] == pytest.approx(finding["figure"], rel=0.05)
        return found["audits"]

    return run


def test_images_and_their_labels(audited):
    found = audited(model={"name": "mlp", "widths": [128]}, max_examples=3)
    assert found["content"]["broken"]
    assert found["labels"]["figure"] == 1


def test_membership(audited):
    found = audited(method={"name": "idlg", "iterations": 1}, model=MLP, max_examples=40)
    assert found["membership"]["figure"] > found["membership"]["baseline"]


def test_a_malicious_server_that_sees_a_sum(audited):
    capture = {"count": 2, "sum": True, "server": "crafted"}
    model = {"name": "mlp", "widths": [128]}
    assert audited(capture, model=model, max_examples=4)["content"]["broken"]


def test_rows_of_a_table(audited, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 8)), columns=list("abcdefgh"))
    table["ward"], table["cost"] = rng.choice(["east", "west"], 300), rng.normal(size=300)
    table.to_csv(tmp_path / "rows.csv", index=False)
    dataset = {"name": "table", "path": tmp_path / "rows.csv", "target": "cost"}
    found = audited(dataset=dataset, task="regression", model=MLP, max_examples=3)
    assert found["content"]["broken"]


def test_a_graph(audited):
    dataset = GRAPH["dataset"] | {"words": 120}
    model = {"name": "gat", "dropout": 0, "feature_dropout": 0}
    partition = {"name": "neighbourhood", "nodes": 6}
    settings = {"dataset": dataset, "model": model, "partition": partition, "training": ONE_STEP}
    assert audited(method={"name": "graph-recovery", "work": 0.5}, **GRAPH | settings)["content"][
        "broken"
    ]


def test_texts(audited, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_DRAWS", 20)
    rows = (json.dumps({"text": text}) for text in sentences(100, 0, 4, 6))
    (tmp_path / "texts.jsonl").write_text("\n".join(rows))
    settings = {"dataset": tmp_path / "texts.jsonl", "model": f"hf:{tiny_model('llama')}"}
    found = audited(**settings, task="next-token", max_examples=2, training=ONE_STEP)
    assert found["content"]["broken"]


def test_the_check_on_epsilon(on_device, tmp_path):
    settings = {"privacy": {"noise_multiplier": 1.5, "clip": 0.3}, "clients": 60}
    settings |= {"clients_per_round": 3}
    with on_device() as device:
        run = scenarios.federate(tiny(**settings, device=device), tmp_path / "device")
    found = epsilon_check(run)
    expected = epsilon_check(scenarios.federate(tiny(**settings), tmp_path / "cpu"))
    assert found["consistent"]
    assert found["estimated"] == pytest.approx(expected["estimated"], rel=1e-3)


def test_the_invert_command(on_device, command, tmp_path):
    given = "invert", "--dataset", "digits", "--model", "lenet-dlg", "--method", "idlg"
    given += "--set", "method.iterations=8"
    with on_device() as device:
        command(*given, "--device", device, "--out", tmp_path / "device")
    command(*given, "--out", tmp_path / "cpu")
    found, expected = (
        read_result(scenarios.RunFolder(tmp_path / name).attacks()[0]) for name in ("device", "cpu")
    )
    assert found["device"] == device
    assert found["scores"]["psnr"] == pytest.approx(expected["scores"]["psnr"], abs=2)


def attacked(model, examples, device, channel, **options):
    model, examples = copy_model(model).to(device), examples.to(torch.device(device))
    client = copy_model(model)
    ONE_STEP.run(client, examples)
    seen = harness.Observation.from_weights(
        model, client, examples.inputs, ONE_STEP, channel=channel
    )
    return attacks.invert(seen, **options)


def written_for_the_cpu(tensor, generator):
    return tensor * (-1) ** torch.arange(tensor.numel()).view(tensor.shape)


CHANNELS = {
    "dense": harness.Channel(),
    "clipped and sparse": harness.Channel(
        defences=[{"name": "clip", "norm": 0.01}], compressor={"name": "topk", "ratio": 0.5}
    ),
    "a user's defence": harness.Channel(defences=[Each(change=written_for_the_cpu)]),
}


@pytest.mark.parametrize("channel", CHANNELS.values(), ids=CHANNELS)
def test_gradient_matching_with_its_scores_and_picture(channel, on_device):
    model, examples = small_cnn(nn.Sigmoid), examples_of(2)
    options = {"method": {"name": "matching", "iterations": 40}}
    with on_device() as device:
        found = attacked(model, examples, device, channel, **options)
    expected = attacked(model, examples, "cpu", channel, **options)
    assert str(found.inputs.device) == device
    assert found.details.get("adapted") == expected.details.get("adapted")
    assert score(found.to("cpu"), examples.images) > score(expected, examples.images) - 2

    there = examples.to(torch.device(device))
    scores = attacks.score_images(found, there.images, there.labels, mean_image=there.images[0])
    picture = scenarios.comparison_png(found, there.truth(), scores)
    assert picture == scenarios.comparison_png(found.to("cpu"), examples.truth(), scores)


def test_scorers_take_tensors_on_the_device(device):
    rows, labels, edges = torch.rand(6, 5).round(), torch.arange(6) % 2, torch.arange(6).view(2, 3)
    tokens, table = torch.arange(24).view(6, 4), harness.TableInput(5, 6)

    def scores(place):
        x, y, e, t = (tensor.to(place) for tensor in (rows, labels, edges, tokens))
        graph = attacks.Reconstruction(x, y, "", 0, e)
        of_graph = attacks.score_graph(graph, x, y, e, mean_features=x.mean(0))
        found = attacks.Reconstruction(x, y, "", 0, description=table)
        return [
            of_graph,
            attacks.score_table(found, x, y, pool=1 - x, commonest_row=x[0]),
            attacks.score_text(attacks.Reconstruction(t, y, "", 0), t, y, pool=t + 1),
        ]

    assert scores(device) == scores("cpu")
