"""One small study, run once."""

import shutil

import pytest
from small_study import STUDY

import scenarios


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.toml").write_text(STUDY)
    return folder, scenarios.study(folder / "study.toml", folder / "out")


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")
