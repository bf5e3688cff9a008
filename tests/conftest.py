import importlib
import os
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import ticking_clock  # noqa: F401  No attack in a test reads the real clock.
import torch
from hypothesis import HealthCheck, settings
from language_models import DISTILGPT2, save_tiny

import harness.federation  # noqa: F401  Switches Flower's telemetry off before a test imports it.
from harness.core.float64 import has_float64
from harness.core.kernels import repeatable_kernels

os.environ["HF_HUB_OFFLINE"] = "1"  # No test waits on the hub. They read its cache, or skip.

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="Where the tests marked `device` run: cuda, mps, or gpu for the stand-in, "
        "whose module standin_gpu must be on the path. Without it they skip.",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="Run all of tests/contracts, and each other file's first test that is not `slow`.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "device: uses the `device` fixture, which --device sets")
    config.addinivalue_line("markers", "slow: takes over five seconds, so --quick passes it over")
    name = config.getoption("--device")
    if name is None:
        return
    try:
        if name.partition(":")[0] == "gpu":
            importlib.import_module("standin_gpu")
            if "STANDIN_TF32" in os.environ:
                _let_the_switch_reach_the_stand_in()
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # A device that is asked for and absent must not pass as skips.
        reason = str(error).partition("\n")[0]
        raise pytest.UsageError(f"--device={name} cannot be used here: {reason}") from None


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker("device")
            if config.getoption("--device") is None:
                item.add_marker(pytest.mark.skip(reason="needs --device"))
    items.sort(key=lambda item: is_a_pages_examples(item.nodeid))
    if config.getoption("--quick"):
        kept = quick_ones(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def quick_ones(items):
    """The contracts reach every built-in component, and each file's first test its main path."""
    firsts = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            firsts.setdefault(item if item.path.parent.name == "contracts" else item.path, item)
    return set(firsts.values())


def is_a_pages_examples(nodeid):
    return "test_docs.py::test_examples_run" in nodeid


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A worker takes whole files, and last the manual page by page, so that all end together."""
    from xdist.scheduler import LoadFileScheduling

    class FilesThenPages(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return nodeid if is_a_pages_examples(nodeid) else super()._split_scope(nodeid)

    return FilesThenPages(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(scope="session")
def device(request):
    """What --device names, with its index, so that it equals a tensor's `device`."""
    return torch.zeros(1, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def float64_device(device):
    if not has_float64(device):
        pytest.skip("this device has no float64")
    return device


@pytest.fixture(autouse=True)
def _without_tf32(request):
    """So that a device can be compared with the CPU. The product's own tests turn it on again."""
    is_wanted = "device" in request.fixturenames and "with_tf32" not in request.fixturenames
    with repeatable_kernels() if is_wanted else nullcontext():
        yield


@pytest.fixture
def with_tf32(device):
    """Leaves cuDNN's default, and checks that it is back after the test."""
    assert torch.backends.cudnn.allow_tf32
    yield
    assert torch.backends.cudnn.allow_tf32


def _let_the_switch_reach_the_stand_in():
    """Its TF32 follows a variable, and cuDNN's follows `allow_tf32`."""
    backend = type(torch.backends.cudnn)
    switch = vars(backend)["allow_tf32"]

    def turn(module, is_on):
        switch.__set__(module, is_on)
        if is_on:
            os.environ["STANDIN_TF32"] = "1"
        else:
            os.environ.pop("STANDIN_TF32", None)

    backend.allow_tf32 = property(lambda module: switch.__get__(module, backend), turn)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def public_data():
    """Finds a public dataset under METAMONKEY_DATA, or skips the test."""

    def find(name):
        root = os.environ.get("METAMONKEY_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"needs {name} under METAMONKEY_DATA")
        return Path(root) / name

    return find


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny "gpt2", "llama" or "distilbert", with its tokenizer. Never change it."""

    @cache
    def folder(family="gpt2", **settings):
        return save_tiny(tmp_path_factory.mktemp(family), family, **settings)

    return folder


@pytest.fixture(scope="session")
def distilgpt2():
    """Its name on the hub, if the hub's cache holds it. Otherwise the test skips."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        if not isinstance(try_to_load_from_cache(DISTILGPT2, file), str):
            pytest.skip("needs distilgpt2 in Hugging Face's cache: make models")
    return DISTILGPT2


@pytest.fixture
def refused(capsys):
    """Runs a command that must exit with 2, and returns its message."""
    from scenarios.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def command(capsys):
    """Runs a command that must succeed, and returns what it printed."""
    from scenarios.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert stop.value.code == 0, printed.err
        return printed.out

    return run
