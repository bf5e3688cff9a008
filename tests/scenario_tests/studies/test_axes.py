"""Any setting as an axis, and a study with no audit."""

import csv
import time

import pytest
import torch

import attacks
import harness
import scenarios
from attacks.images import scoring
from scenarios.audits import settings as audit_settings
from scenarios.studies.cells import expand

TINY = {"model": {"name": "mlp", "widths": [16]}, "clients": 2, "rounds": 1, "max_examples": 1}


def cells_of(federation=None, **grid):
    return expand(scenarios.StudyConfig(federation=federation or {}, grid=grid))


def lines_of(folder):
    with (folder / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_control_keeps_all_but_the_protection():
    axes = {"training.batch_size": [8, 16], "capture.sum": [False, True], "compressor": ["sign"]}
    cells = cells_of(**axes)
    assert len(cells) == 8
    for cell in cells[1::2]:
        own, control = (harness.FederationConfig(**c.settings) for c in (cell, cell.control))
        assert control == harness.FederationConfig(**cell.settings | {"compressor": "dense"}) != own
        assert cell.labels["training.batch_size"] == str(own.training.batch_size)


def test_epsilons_share_one_control():
    control, *cells = cells_of(
        {"training": {"rule": "dp-sgd"}}, training={"rule": {"epsilon": [8, 2]}}
    )
    assert [c.labels["training.rule.epsilon"] for c in (control, *cells)] == ["none", "8", "2"]
    assert [harness.FederationConfig(**c.settings).training.rule.epsilon for c in cells] == [8, 2]
    assert [cell.control for cell in cells] == [control] * 2
    assert "rule" not in control.settings["training"]


def test_an_axis_of_ones_own_sets_several_settings():
    cells = cells_of(
        {"rounds": 3},
        way=[
            {"label": "plain"},
            {"label": "signs", "compressor": "sign"},
            {"label": "private", "defence": "dp-sgd", "rounds": 5},
            {"label": "summed", "capture": {"sum": True}},
        ],
    )
    pairs = [(c.labels["way"], c.control and c.control.labels["way"]) for c in cells]
    assert pairs == [
        *(("plain", None), ("signs", "plain")),
        *(("private, undefended", None), ("private", "private, undefended")),
        ("summed", None),
    ]
    assert [cell.settings["rounds"] for cell in cells] == [3, 3, 5, 5, 3]


def test_an_empty_table_that_turns_something_on_has_its_own_control():
    whole = {"name": "pretrained", "source": "tiny"}
    models = [whole | {"label": "whole"}, whole | {"lora": {}, "label": "LoRA"}]
    cells = cells_of(model=models, compressor=["sign"])
    assert [cell.control for cell in cells] == [None, cells[0], None, cells[2]]
    assert cells[2].settings["model"]["lora"] == {}


@pytest.mark.parametrize(
    ("own", "axis"),
    [
        ({"compressor": "topk"}, {"compressor": [{"name": "quantize", "bits": 4}]}),
        ({"compressor": {"name": "topk"}}, {"compressor": ["quantize"]}),
        ({"training.optimizer": "adam"}, {"training.optimizer": [{"optimizer": "sgd"}]}),
    ],
)
def test_no_axis_replaces_the_component_that_another_named(own, axis):
    with pytest.raises(harness.InputError, match=r"grid\.way sets .* too"):
        cells_of(way=[{"label": "mine", **own}], **axis)


def test_the_attack_is_an_axis_as_a_whole():
    cells = cells_of(attack=[{"label": "short", "seconds": 1}, {"method": "dlg"}])
    assert [cell.attack for cell in cells] == [{"seconds": 1}, {"seconds": 10, "method": "dlg"}]


def test_messages_that_one_attack_breaks_resist_no_other(register, tmp_path):
    undefended = []

    class Recalling(attacks.Attack):
        """A stand-in for a strong attack: the control's client sent the same image."""

        recalls: bool
        iterations: int

        def run(self, observation, budget, seed):
            if not observation.channel.defences:
                undefended.append(attacks.invert(observation, method="closed-form"))
            elif not self.recalls:
                return attacks.invert(observation, method={"name": "matching", "iterations": 1})
            return undefended[-1]

    def verdicts(*recalls):
        methods = [{"name": "recalling", "recalls": own, "iterations": 1} for own in recalls]
        config = scenarios.StudyConfig(
            federation=TINY | {"capture": {"count": 1}},
            grid={"attack.method": methods, "defence": [{"name": "noise", "std": 5.0}]},
            attack={"seconds": None},
        )
        return [(row["verdict"], row["why"]) for row in scenarios.study(config, tmp_path)[1::2]]

    register(attacks.ATTACKS, recalling=Recalling)
    assert verdicts(False) == [("resisted this attack", None)]
    assert verdicts(False, True) == [
        ("inconclusive", "These messages leak to another attack in this study."),
        ("leaks", None),
    ]


def test_the_settings_of_an_object_are_no_axis():
    with pytest.raises(harness.InputError, match="model is an object"):
        cells_of({"model": torch.nn.Linear(64, 10)}, **{"model.width": [4, 8]})


def test_seeds_by_alpha_is_a_plain_accuracy_table(command, tmp_path):
    (tmp_path / "alpha.toml").write_text(
        'audit = false\n[federation]\nmodel = "mlp"\nrounds = 1\nclients = 3\n'
        'partition = "dirichlet"\n[grid]\npartition.alpha = [0.1, 10]\nseed = [0, 1]'
    )
    printed = command("study", tmp_path / "alpha.toml", "--out", tmp_path / "out")
    lines = lines_of(tmp_path / "out")
    assert [line["partition.alpha"] for line in lines] == ["0.1", "10"]
    direct = [
        scenarios.federate(
            harness.FederationConfig(
                **{"model": "mlp", "rounds": 1, "clients": 3, "personalisation": {}, "threads": 1},
                partition={"name": "dirichlet", "alpha": 0.1},
                seed=seed,
            ),
            tmp_path / str(seed),
        ).rounds()[-1]["accuracy"]
        for seed in (0, 1)
    ]
    assert float(lines[0]["accuracy"]) == pytest.approx(sum(direct) / 2)
    table = (tmp_path / "out" / "table.tex").read_text(encoding="utf-8")
    assert r"Partition alpha & Accuracy & Personal & Sent \\" in table
    assert "leak" not in (printed + table + " ".join(lines[0])).lower()
    assert not list(tmp_path.glob("out/runs/*/observations/*"))


def test_an_axis_name_stays_text_in_the_csv(tmp_path):
    grid = {"=sum": [{"label": "+1", "rounds": 1}, {"label": "two", "rounds": 2}]}
    scenarios.study(scenarios.StudyConfig(federation=TINY, grid=grid, audit=False), tmp_path)
    assert [line["'=sum"] for line in lines_of(tmp_path)] == ["'+1", "two"]


def test_attacks_share_their_training_and_keep_their_own_figures(tmp_path):
    methods = ["closed-form", {"name": "matching", "iterations": 1}]
    config = scenarios.StudyConfig(
        federation=TINY | {"capture": {"count": 1}},
        grid={"attack.method": methods},
        attack={"seconds": None},
    )
    exact, weak = scenarios.study(config, tmp_path)
    assert exact["runs"] == weak["runs"]
    assert len(list(tmp_path.glob("runs/*"))) == 1
    assert (exact["methods"], weak["methods"]) == (["closed-form"], ["matching"])
    assert exact["figures"]["leakage"]["mean"] > weak["figures"]["leakage"]["mean"] + 10
    assert (exact["control"], weak["control"]) == (1, 2)


def test_sizes_get_a_figure_and_lpips_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_settings, "perceptual_metric", lambda: None)
    monkeypatch.setattr(scoring, "perceptual_distance", lambda a, _: torch.full([len(a)], 0.25))
    config = scenarios.StudyConfig(
        federation=TINY | {"max_examples": 3, "capture": {"count": 1, "probes": [1]}},
        grid={"delta": [1e-6]},
        attack={"seconds": None, "method": "closed-form", "lpips": True},
    )
    (row,) = scenarios.study(config, tmp_path)
    assert [kind["examples"] for kind in row["audits"]["content"]["kinds"]] == [3, 1]
    assert (tmp_path / "figures" / "leakage-size-1.pdf").exists()
    assert "& LPIPS &" in (tmp_path / "table.tex").read_text(encoding="utf-8")
    (line,) = lines_of(tmp_path)
    assert (line["lpips"], line["grid.delta"]) == ("0.25", "1e-06")


@pytest.mark.parametrize(("name", "clock"), [("cpu", time.process_time), ("wall", time.monotonic)])
def test_the_budget_counts_on_the_chosen_clock(name, clock, register, tmp_path):
    clocks = []

    class Watcher(attacks.Attack):
        def run(self, observation, budget, seed):
            clocks.append(budget.clock.stands_for)
            return attacks.invert(observation, method="closed-form")

    register(attacks.ATTACKS, watcher=Watcher)
    config = harness.FederationConfig(**TINY, capture={"rounds": [1]})
    run = scenarios.federate(config, tmp_path)
    (result,) = scenarios.audit(run, seconds=5, method="watcher", clock=name)
    assert clocks == [clock]
    assert ("clock" in result["settings"]) == (name == "cpu")
