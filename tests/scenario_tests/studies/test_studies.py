import csv
import json
import shutil
import subprocess
import sys
from statistics import fmean

import pytest
from scipy import stats

import attacks
import harness
import scenarios
from attacks import MODALITIES
from harness import InputError
from harness.federation.server import Server
from scenarios.reports.study_tables import as_latex
from scenarios.studies.cells import expand
from scenarios.studies.jobs import Job
from scenarios.studies.plan import plan
from scenarios.studies.verdicts import why_inconclusive

is_broken, leaks = MODALITIES.build("images").is_broken, MODALITIES.build("images").leaks

NASTY = r"=1+<b>50% & $x_1$ \input{y}"
STUDY = f"""
title = "<i>Mine</i>"

[federation]
model = {{ name = "mlp", widths = [16] }}
clients = 2
rounds = 2
max_examples = 1

[grid]
compressor = [{{ name = "cast", label = '{NASTY}' }}]
defence = ["none", [{{ name = "clip" }}, {{ name = "noise", std = 5.0 }}]]
seed = [0, 1]

[attack]
seconds = 0.1
"""
PLUGINS = """
import os
import torch
import attacks, harness
from helper import SHADE

@harness.DATASETS.register("stripes")
class Stripes(harness.Dataset):
    def load(self, root):
        images = torch.rand(40, 1, 6, 6, generator=torch.Generator().manual_seed(0))
        return harness.ImageData.split(images, torch.arange(40) % 2, ["a", "b"])

@harness.MODELS.register("probe")
class Probe(harness.Architecture):
    def build(self, inputs, classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, classes))

@harness.COMPRESSORS.register("halves")
class Halves(harness.Compressor):
    compression_param_names = ("values",)
    def encode(self, tensor, generator):
        return {"values": tensor.half()}
    def decode(self, parts, shape):
        return parts["values"]

@harness.DEFENCES.register("crash")
class Crash(harness.Defence):
    def apply(self, update, generator):
        os._exit(1)

@attacks.ATTACKS.register("grey")
class Grey(attacks.Attack):
    def run(self, observation, budget, seed):
        count, shape = observation.inputs.count, observation.inputs.shape
        pixels = torch.full((count, *shape), SHADE)
        return attacks.Reconstruction(pixels, torch.zeros(count).long(), "grey", 1.0)
"""
PLUGGED_IN = """
plugins = ["my parts.py"]
federation = {dataset = "stripes", model = "probe", clients = 2, rounds = 1, max_examples = 2}
grid = {compressor = "halves", defence = ["none", "crash"]}
attack = {method = "grey"}
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.toml").write_text(STUDY)
    return folder, scenarios.study(folder / "study.toml", folder / "out")


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def test_the_control_is_added_and_decides_the_verdicts(finished):
    control, cast, noised = finished[1]
    assert (control["labels"]["compressor"], control["labels"]["defence"]) == ("dense", "none")
    assert [row["verdict"] for row in finished[1]] == ["leaks", "leaks", "resisted this attack"]
    assert [row["messages"] for row in finished[1]] == [8] * 3
    assert cast["figures"]["epsilon"] is None
    assert noised["figures"]["privacy_unit"] == "client"
    assert noised["figures"]["leakage"]["mean"] < control["figures"]["leakage"]["mean"] - 10


def test_figures_are_those_of_the_runs(finished):
    folder, (_, _, row) = finished
    runs = [scenarios.RunFolder(folder / "out" / "runs" / key) for key in row["runs"].values()]
    scores = [
        [json.loads((path / "result.json").read_text())["scores"]["psnr"] for path in run.attacks()]
        for run in runs
    ]
    means = list(map(fmean, scores))
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert row["figures"]["leakage"] == pytest.approx(
        {"mean": fmean(means), "ci95": (high - low) / 2}
    )
    assert row["figures"]["worst"] == max(map(max, scores))
    assert row["figures"]["accuracy"]["mean"] == fmean(run.rounds()[-1]["accuracy"] for run in runs)


def test_a_name_stays_text_in_every_output(finished):
    out = finished[0] / "out"
    with (out / "results.csv").open(encoding="utf-8") as file:
        assert [line["compressor"] for line in csv.DictReader(file)] == [
            "dense",
            *[f"'{NASTY}"] * 2,
        ]
    escaped = r"=1+\textless{}b\textgreater{}50\% \& \$x\_1\$ \textbackslash{}input\{y\}"
    assert escaped in (out / "table.tex").read_text(encoding="utf-8")
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;50% &amp;" in page
    assert "<b>50" not in page
    assert "<i>" not in page
    assert [file.read_bytes()[:4] for file in (out / "figures").iterdir()] == [b"%PDF"] * 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles(finished, tmp_path):
    table = (finished[0] / "out" / "table.tex").read_text(encoding="utf-8")
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{table}\\end{{document}}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").exists()


def test_a_new_attack_needs_no_training_and_a_repeat_no_attack(copied, command, monkeypatch):
    trained = count_calls(monkeypatch, Server, "run")
    attacked = count_calls(monkeypatch, attacks, "invert")
    before = (copied / "out" / "results.csv").read_bytes()
    command("study", copied / "study.toml", "--out", copied / "out")
    assert (len(trained), len(attacked)) == (0, 0)
    assert (copied / "out" / "results.csv").read_bytes() == before
    changes = "--set", "attack.seed=1", "--set", "grid.seed=[0]", "--set", "grid.defence=none"
    command("study", copied / "study.toml", "--out", copied / "out", *changes)
    assert (len(trained), len(attacked)) == (0, 8)


def test_an_interrupted_study_resumes(finished, refused, tmp_path, monkeypatch):
    config = scenarios.StudyConfig(
        federation={
            "model": {"name": "mlp", "widths": [16]},
            "clients": 2,
            "rounds": 2,
            "max_examples": 1,
        },
        grid={"seed": [0, 1]},
        attack={"seconds": 0.1},
    )
    commit = Server._commit

    def stop_in_the_second_run(server, server_round, outcome):
        commit(server, server_round, outcome)
        if server.federation.config.seed == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Server, "_commit", stop_in_the_second_run)
        with pytest.raises(KeyboardInterrupt):
            scenarios.study(config, tmp_path)
    assert "unfinished" in refused("report", tmp_path)
    rounds = count_calls(monkeypatch, Server, "_train")
    (row,) = scenarios.study(config, tmp_path)
    assert len(rounds) == 1
    assert row["figures"]["accuracy"] == finished[1][0]["figures"]["accuracy"]


def test_a_failed_seed_is_shown_and_never_averaged_away(copied, monkeypatch):
    shutil.rmtree(copied / "out" / "runs" / finished_key(copied, cell=3, seed="1"))
    monkeypatch.setattr(Server, "run", lambda *_: 1 / 0)
    row = scenarios.study(copied / "study.toml", copied / "out")[2]
    assert (row["figures"], row["verdict"]) == (None, "inconclusive")
    for name in ("results.csv", "report.html"):
        assert "ZeroDivisionError" in (copied / "out" / name).read_text(encoding="utf-8")
    assert "1 of 2 seeds failed" in (copied / "out" / "table.tex").read_text(encoding="utf-8")


def finished_key(folder, cell, seed):
    return json.loads((folder / "out" / "results.json").read_text())["cells"][cell - 1]["runs"][
        seed
    ]


def test_plug_ins_run_side_by_side_and_a_crash_fails_one_cell(tmp_path):
    (tmp_path / "my parts.py").write_text(PLUGINS)
    (tmp_path / "helper.py").write_text("SHADE = 0.5")
    (tmp_path / "study.toml").write_text(PLUGGED_IN)
    command = [
        sys.executable,
        "-m",
        "scenarios.cli",
        "study",
        tmp_path / "study.toml",
        "--jobs",
        "2",
    ]
    done = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, text=True)
    assert (done.returncode, "1 of 3 cells" in done.stderr) == (1, True), done.stderr
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["cells"]
    assert [bool(row["failures"]) for row in rows] == [False, False, True]
    # This attack breaks nothing, the control included.
    assert {row["verdict"] for row in rows} == {"inconclusive"}
    assert rows[1]["figures"]["bytes_up"]["mean"] != rows[0]["figures"]["bytes_up"]["mean"]


def test_every_setup_has_one_control_without_any_defence():
    config = scenarios.StudyConfig(
        federation={"compressor": "topk", "error_feedback": True},
        grid={
            "algorithm": ["fedavg", "FedProx"],
            "defence": ["clip", "dp-sgd"],
            "optimizer": "adam",
        },
    )
    cells = expand(config)
    assert [cell.title.removeprefix("digits, cnn, ") for cell in cells[3:]] == [
        "fedprox, adam 0.001, dense, none",
        "fedprox, adam 0.001, topk with feedback, clip",
        "fedprox, adam 0.001, topk with feedback, dp-sgd",
    ]
    assert [cell.control for cell in cells] == [None, cells[0], cells[0], None, cells[3], cells[3]]


def test_compressors_and_defences_can_vary_apart():
    grid = {"compressor": ["sign", "cast"], "defence": ["none", "clip"], "cross": False}
    titles = [cell.title.split(", ", 4)[-1] for cell in expand(scenarios.StudyConfig(grid=grid))]
    assert titles == ["dense, none", "sign, none", "cast, none", "dense, clip"]


def test_a_dry_run_lists_the_cells_and_writes_nothing(copied, command):
    printed = command("study", copied / "study.toml", "--dry-run", "--out", copied / "new")
    assert "3 cells, 6 runs" in printed
    assert NASTY in printed
    assert not (copied / "new").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[grid]\ncompresor = ["topk"]',
            "grid.compresor: no such setting. Did you mean 'compressor'",
        ),
        ('[grid]\nalgorithm = ["fedavgg"]', "grid.algorithm: There is no strategy named 'fedavgg'"),
        ('[grid]\ncompressor = [{name = "topk", ratio = 2}]', "grid.compressor.ratio: must be"),
        ('[grid]\ndefence = [{name = "noise", sd = 2}]', "grid.defence.0.sd: no such setting"),
        ('[grid]\ndataset = ["digits", "digts"]', "Did you mean 'digits'"),
        ('[grid]\nmodel = "convnet"\ndefence = "dp-sgd"', "Use GroupNorm"),
        ('[grid]\ncompressor = ["topk", "TopK"]', "two cells are both called"),
        ('[grid]\ncompressor = ["topk", {name = "topk", ratio = 0.01}]', "repeats"),
        ("[grid]\nseed = [1, 1]", "grid.seed: a seed is given twice"),
        (f"[grid]\nseed = {list(range(1001))}", "the limit is 1,000"),
        ('[federation]\nmodel = "mlp"\n[grid]\nmodel = "cnn"', "sets this too"),
        ("[federation]\nround = 3", "federation.round: no such setting"),
        ('[federation]\nengine = "ray"', "federation.engine"),
        ("[attack]\nseconds = 0", "attack.seconds"),
        ('[attack]\nmethod = "graph-recovery"', "attack.method: This attack rebuilds a graph"),
        ('[attack]\nmethod = "closed-form"', "attack.method: No linear layer"),
        (
            'grid.dataset = "generated-graph"\nattack.method = "dlg"',
            "attack.method: Gradient matching rebuilds images",
        ),
        ('[grid]\ndefence = {name = "none", std = 1}', '"none" takes no settings'),
        ('[grid]\ndefence = {name = "dp-sgd", clip = 0}', "grid.defence.clip: must be"),
        ('[grid]\ndefence = "dp-sgd"\nalgorithm = "per-fedavg"', "grid.defence: dp-sgd would"),
        ('[grid]\noptimizer = {name = "sgd", optimizer = "adam"}', "either name or optimizer"),
        (
            '[grid]\ncompressor = {name = "quantize", bits = 1, error_feedback = true}',
            "grid.compressor.error_feedback: the residual",
        ),
        ('federation.compressor = "topk"\ngrid = {defence = "clip", cross = false}', "grid.cross"),
        ('plugins = ["gone.py"]', "gone.py does not exist"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_its_key_before_any_compute(text, message, refused, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    assert message in refused("study", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_jobs_must_be_positive(tmp_path):
    with pytest.raises(InputError, match="jobs"):
        scenarios.study(scenarios.StudyConfig(), tmp_path, jobs=0)


def test_a_lucky_blur_is_no_break_and_a_noisy_likeness_is():
    def image(psnr, ssim, identified):
        baselines = {"baseline_psnr": 12, "baseline_ssim": 0.1}
        return {"images": [{"psnr": psnr, "ssim": ssim, "identified": identified, **baselines}]}

    assert not is_broken(image(17, 0.2, identified=False))
    assert not is_broken(image(13, 0.2, identified=True))
    assert is_broken(image(11, 0.5, identified=True))


def test_likenesses_that_labels_and_luck_explain_are_no_leak():
    def messages(matched, psnr=18, pool=500):
        image = {"psnr": psnr, "ssim": 0.2, "baseline_psnr": 12, "baseline_ssim": 0.1}
        images = [image | {"identified": at < matched} for at in range(48)]
        return [{"images": images[at : at + 4], "pool_size": pool} for at in range(0, 48, 4)]

    # At a chance of 13 in 513, four of 48 come 3.3% of the time, and five 0.7%.
    assert [leaks(messages(n), classes=10) for n in (0, 4, 5)] == [False, False, True]
    assert not leaks(messages(48, pool=0), classes=10)
    assert leaks(messages(1, psnr=30, pool=0), classes=10)


def test_only_a_fair_and_complete_test_is_resisted(finished):
    control, _, row = finished[1]
    dense = {"blind_spot": MODALITIES.build("graph").blind_spot([{"baseline_feature_f1": 1.0}])}
    assert why_inconclusive(row, control) is None
    assert "luck" in why_inconclusive(row | {"broken": 1}, control)
    assert "fewer messages" in why_inconclusive(row | {"messages": 7}, control)
    assert "dense" in why_inconclusive(row | dense, control)
    assert "control failed" in why_inconclusive(row, control | {"failures": {"1": "Error"}})
    assert "did not break" in why_inconclusive(row, control | {"verdict": "inconclusive"})


def test_greek_in_a_label_becomes_mathematics(finished):
    control, _, row = finished[1]
    labels = row["labels"] | {"defence": "ε≤8,\aΔ"}
    assert r"$\varepsilon$$\leq$8, $\Delta$" in as_latex([control, row | {"labels": labels}])


def test_capture_settings_join_the_default_rounds():
    (cell,) = expand(scenarios.StudyConfig(federation={"capture": {"grants": ["labels"]}}))
    assert cell.settings["capture"] == {"rounds": [1, 10], "count": 2, "grants": ["labels"]}


def test_an_optimizer_shows_the_settings_that_a_graph_brings():
    grid = {"dataset": "generated-graph", "optimizer": ["SGD", {"name": "sgd", "weight_decay": 0}]}
    labels = [cell.labels["optimizer"] for cell in expand(scenarios.StudyConfig(grid=grid))]
    assert labels == ["sgd 2 weight_decay=0.001", "sgd 2"]


def test_a_component_that_a_script_changes_is_trained_again(monkeypatch):
    def key(factor, blank_lines=0, register=True):
        script = {"__name__": "__main__", "harness": harness}
        method = f"def apply(self, u, g): return {{n: {factor} * t for n, t in u.items()}}"
        exec("\n" * blank_lines + f"class Scale(harness.Defence):\n    {method}", script)
        with monkeypatch.context() as patch:
            patch.setattr(harness.DEFENCES, "_classes", dict(harness.DEFENCES._classes))
            if register:
                harness.DEFENCES.register("scale")(script["Scale"])
            planned = plan(scenarios.StudyConfig(grid={"defence": [script["Scale"]()]}))
        return list(planned.jobs.values())[1][0].key

    assert key(0.5) == key(0.5, blank_lines=3) != key(0.25)
    with pytest.raises(InputError, match="Register the defence Scale"):
        key(0.5, register=False)


def test_a_faulty_or_edited_plug_in_is_named(refused, tmp_path):
    code = (
        "import harness\n@harness.MODELS.register('faulty')\n"
        "class Faulty(harness.Architecture):\n    def build(self, inputs, classes): 1 / 0\n"
    )
    (tmp_path / "parts.py").write_text(code)
    (tmp_path / "study.toml").write_text('plugins = "parts.py"\ngrid.model = "faulty"')
    arguments = "study", tmp_path / "study.toml", "--dry-run"
    assert "parts.py raised ZeroDivisionError: division by zero (line 4)" in refused(*arguments)
    (tmp_path / "parts.py").write_text(code.replace("1 / 0", "pass"))
    assert "parts.py has changed since" in refused(*arguments)


def test_list_shows_components_with_their_settings(command, refused):
    printed = command("list")
    for part in ("topk", "ratio=0.01", "per-fedavg", "adamw_8bit", "matching", "dirichlet", "anil"):
        assert part in printed
    assert "topk" not in command("list", "defences")
    assert command("list", "Algorithm") == command("list", "strategies")
    assert "Did you mean 'defences'" in refused("list", "defenses")


def test_a_job_brings_its_plug_ins_to_a_machine_that_lacks_them(tmp_path):
    (tmp_path / "gone").mkdir()
    file = tmp_path / "gone" / "parts.py"
    sources = {
        file: b"import harness\nfrom faraway import SCALE\n"
        b"@harness.DEFENCES.register('shrink')\nclass Shrink(harness.Defence):\n"
        b"    def apply(self, update, generator):\n"
        b"        return {name: SCALE * t for name, t in update.items()}\n",
        file.with_name("faraway.py"): b"SCALE = 0.5",
    }
    settings = {"model": "mlp", "rounds": 1, "max_examples": 1, "capture": {"rounds": [1]}}
    job = Job("key", 0, settings | {"defences": ["shrink"]}, {"seconds": 0.1}, (file,), sources)
    outcome = job.run(tmp_path / "run")
    assert outcome.error is None
    assert "shrink" in " ".join(outcome.attacks[0]["threat_model"])
