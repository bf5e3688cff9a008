"""The commands that a newcomer types first train a model that learns, and show a leak."""

import json
import re
import shlex
from pathlib import Path

import pytest

import scenarios

ROOT = Path(__file__).parents[3]


def first(page, name):
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", " ")
    return shlex.split(re.search(f"^metamonkey ({name} .*)", text, re.MULTILINE)[1], comments=True)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorials/federation.md"])
@pytest.mark.slow
def test_the_first_federation_learns(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(*first(page, "federate"))
    assert scenarios.RunFolder(*Path("runs").iterdir()).rounds()[-1]["accuracy"] > 0.75


@pytest.mark.slow
def test_the_readmes_message_is_rebuilt(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(*first("README.md", "federate"), "--rounds", 1)
    assert "learns the content" in command(*first("README.md", "audit"))
    results = (attack / "result.json" for attack in scenarios.RunFolder("runs/first").attacks())
    scores = [json.loads(file.read_text())["scores"] for file in results]
    assert max(own["psnr"] - own["baseline_psnr"] for own in scores) > 15
