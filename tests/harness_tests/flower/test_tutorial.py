"""The tutorial's app, with its simulation in this process instead of on Ray."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from flower_grid import run_embedded

PAGE = (Path(__file__).parents[3] / "docs/tutorials/flower.md").read_text(encoding="utf-8")


@pytest.fixture
def app(tmp_path, monkeypatch):
    """The path of app.py, in a working folder that has all of the tutorial's files."""

    def simulate(server_app, client_app, num_supernodes):
        run_embedded(server_app, client_app, num_supernodes)

    for name, text in re.findall(r"^```python file=(\S+)\n(.*?)^```$", PAGE, re.M | re.S):
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("flwr.simulation.run_simulation", simulate)
    yield tmp_path / "app.py"
    sys.modules.pop("task", None)


@pytest.mark.usefixtures("app")
def test_the_app_gives_its_images_away():
    runpy.run_path("app.py", run_name="__main__")
    assert len(list(Path("messages").iterdir())) == 6
    assert runpy.run_path("audit.py")["scores"]["identified"] == 1
    assert Path("leak.png").read_bytes().startswith(b"\x89PNG")


def test_the_suggested_defence_stops_that_attack(app):
    defended = re.search(r"`(harness\.Channel\(defences=.*?)`", PAGE)[1]
    app.write_text(app.read_text().replace("harness.Channel()", defended))
    runpy.run_path("app.py", run_name="__main__")
    with pytest.raises(AssertionError) as failure:
        runpy.run_path("audit.py")
    scores = failure.traceback[-1].locals["scores"]
    assert scores["psnr"] < scores["baseline_psnr"] + 3
