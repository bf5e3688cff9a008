"""The user's own components in a study."""

import json
import subprocess
import sys

import pytest

import harness
import scenarios
from harness import InputError
from scenarios.studies.jobs import Job
from scenarios.studies.plan import plan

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


@pytest.mark.slow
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


def test_a_component_that_a_script_changes_is_trained_again(monkeypatch):
    def key(factor, blank_lines=0, register=True):
        script = {"__name__": "__main__", "harness": harness}
        method = f"def apply(self, u, g): return {{n: {factor} * t for n, t in u.items()}}"
        exec("\n" * blank_lines + f"class Scale(harness.Defence):\n    {method}", script)
        with monkeypatch.context() as patch:
            patch.setattr(harness.DEFENCES, "_registered", dict(harness.DEFENCES._classes))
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
    job = Job(
        "key", 0, settings | {"defences": ["shrink"]}, {"cell": {"seconds": 0.1}}, (file,), sources
    )
    outcome = job.run(tmp_path / "run")["cell"]
    assert outcome.error is None
    assert "shrink" in " ".join(outcome.attacks[0]["threat_model"])
