"""Real Ray and real `flwr run`. They start only where there is no network but loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from harness.engines.ray import import_ray, ray_session, resources_of, worker_device

pytest.importorskip("ray", reason='needs pip install ".[ray]"')
offline = pytest.mark.skipif(
    any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"),
    reason="Ray starts only in a network namespace with loopback alone: make test SANDBOX=...",
)
pytestmark = [offline, pytest.mark.slow]

ROOT = Path(__file__).parents[3]
BIN = Path(sys.executable).parent
HUNG = 600
"""Seconds. They only end a wait that would never end."""
CONFIG = """
clients = 4
clients_per_round = 2
rounds = 3
max_examples = 16
threads = 1
model = "model.py:build"
compressor = "topk"
error_feedback = true
personalisation = {}
capture = {rounds = [3], probes = [4]}
"""
MODEL = """
import os
import torch
from torch import nn

class Fragile(nn.Dropout):
    def forward(self, x):
        if torch.is_grad_enabled() and os.path.exists(__file__ + ".die"):
            os._exit(1)
        return super().forward(x)

def build():
    features = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), Fragile()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(144, 10))
"""
DEFENCE = """
import torch, harness

@harness.DEFENCES.register("scramble")
class Scramble(harness.Defence):
    def apply(self, update, generator):
        return {name: torch.randn(t.shape, generator=generator) for name, t in update.items()}
"""
STUDY = """
plugins = ["defence.py", "ticking_clock.py"]
federation = {model = "mlp", clients = 2, rounds = 1, max_examples = 1}
grid = {defence = "scramble"}
attack = {seconds = 0.1}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a config, and with a mark by which to find every process started in it."""
    (tmp_path / "run.toml").write_text(CONFIG)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "meta.py").write_text("raise SystemExit('the wrong meta')")
    (tmp_path / "home").mkdir()
    # Ray notes its cluster's address there, and a later `flwr run` would wait for that cluster.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:
        monkeypatch.setenv("RAY_TMPDIR", short_path)
        yield tmp_path
        for process in started_in(tmp_path):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def started_in(project):
    found = psutil.process_iter(["environ", "status"])
    return [p for p in found if (p.info["environ"] or {}).get("TEST_MARK") == str(project)]


def run(project, program, *arguments, cwd=None):
    environment = os.environ | {
        "TEST_MARK": str(project),
        "HOME": str(project / "home"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "SPT_NOENV": "1",  # Or Ray's process titles overwrite the mark.
    }
    with (project / "log").open("w+") as log:
        code = subprocess.call(
            [BIN / program, *map(str, arguments)],
            cwd=cwd or project,
            env=environment,
            stdout=log,
            stderr=log,
            timeout=HUNG,
        )
        log.seek(0)
        return code, log.read()


def federate(project, *arguments):
    return run(project, "metamonkey", "federate", "run.toml", *arguments)


def results(folder):
    names = "model.safetensors", "rounds.jsonl", "observations/*"
    return [file.read_bytes() for name in names for file in sorted(folder.glob(name))]


@pytest.fixture
def embedded(project, command):
    command("federate", project / "run.toml", "--out", project / "embedded")
    expected = results(project / "embedded")
    assert len(expected) == 4
    return expected


def test_ray_gives_the_embedded_weights_and_leaves_nothing_behind(project, embedded):
    code, log = federate(project, "--engine", "ray", "--out", "ray")
    assert code == 0, log
    assert results(project / "ray") == embedded
    assert not psutil.wait_procs(started_in(project), timeout=HUNG)[1]
    assert not list((project / "home").glob("ray*"))


def test_a_dead_worker_stops_the_run(project):
    (project / "model.py.die").touch()
    code, log = federate(project, "--engine", "ray", "--out", "ray")
    assert code == 1
    assert "A worker died" in log
    assert not (project / "ray" / "model.safetensors").exists()


def test_an_existing_cluster_is_used_and_left_running(project, embedded):
    (project / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    head = "--head", "--port", port, "--num-cpus", 1, "--include-dashboard", "false"
    code, log = run(project, "ray", "start", *head, cwd=project / "home")
    assert code == 0, log
    address = "--ray-address", f"127.0.0.1:{port}"
    code, log = run(project, "metamonkey", "federate", project / "run.toml", *address, "--out",
                    project / "ray", cwd=project / "home")  # fmt: skip
    assert code == 0, log
    assert results(project / "ray") == embedded

    (project / "defence.py").write_text(DEFENCE)
    shutil.copy(ROOT / "tests" / "ticking_clock.py", project)
    (project / "study.toml").write_text(STUDY)
    arguments = "study", project / "study.toml", *address, "--out", project / "study"
    code, log = run(project, "metamonkey", *arguments, cwd=project / "home")
    assert code == 0, log
    cells = json.loads((project / "study" / "results.json").read_text())["cells"]
    assert [cell["verdict"] for cell in cells] == ["leaks", "resisted this attack"]
    assert len(list(project.glob("study/runs/*/attacks/*/comparison.png"))) == 2 + 3 * 2
    assert "raylet" in {process.name() for process in started_in(project)}


def test_flwr_run_gives_the_embedded_weights(project, embedded):
    (project / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    settings = (
        f"config={json.dumps(str(project / 'run.toml'))} out={json.dumps(str(project / 'out'))}"
    )
    nodes = "num-supernodes=4 client-resources-num-cpus=2"
    arguments = ".", "--stream", "--run-config", settings, "--federation-config", nodes
    code, log = run(project, "flwr", "run", *arguments, cwd=ROOT)
    assert code == 0, log
    assert results(project / "out") == embedded, log


def test_workers_share_the_gpu_that_ray_gives_them(project, monkeypatch):
    """Ray only counts GPUs, so one that is declared will do."""
    ray = import_ray(local=True)
    monkeypatch.setattr(ray, "init", partial(ray.init, num_cpus=2, num_gpus=1))
    with ray_session(None):
        from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources

        half, whole = (resources_of(ray, 1, "cuda:1", share) for share in (0.5, 1))
        assert list(map(pool_size_from_resources, (half, whole))) == [2, 1]
        there = ray.remote(worker_device)
        assert ray.get(there.options(**half).remote("cuda:1")) == "cuda"
        assert ray.get(there.remote("cuda:1")) == worker_device("cuda:1") == "cuda:1"
