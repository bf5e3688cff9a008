"""The home folder that a local Ray starts with, as each operating system looks it up."""

import ntpath
import os
import posixpath
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.engines import ray


@pytest.mark.parametrize(("system", "variable"), [(ntpath, "USERPROFILE"), (posixpath, "HOME")])
def test_the_head_gets_a_scratch_one_and_workers_the_users(system, variable, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    before, seen = dict(os.environ), {}

    def init(runtime_env, **_):
        seen["head"] = Path(system.expanduser("~"), "ray_bootstrap_config.yaml").read_text()
        seen["workers"] = runtime_env["env_vars"][variable]

    mock = SimpleNamespace(init=init, is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setattr(ray, "import_ray", lambda local: mock)
    with ray.ray_session(None):
        assert dict(os.environ) == before
    assert seen == {"head": "{}", "workers": str(tmp_path)}
    assert not list(tmp_path.iterdir())
