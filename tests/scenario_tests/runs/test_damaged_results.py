"""A value that is lost deep within a result is blamed on its file."""

import functools
import json
import operator
import shutil
from pathlib import Path

import pytest

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1"
RESULT = "run", "attacks/*/result.json"
RESULTS = "study", "results.json"


@pytest.mark.parametrize(
    "harm", [operator.delitem, lambda table, key: table.update({key: "?"})], ids=["lost", "text"]
)
@pytest.mark.parametrize(
    ("kind", "pattern", "keys"),
    [
        (*RESULT, ("settings", "seed")),
        (*RESULT, ("scores", "images")),
        (*RESULT, ("scores", "images", 0, "match")),
        (*RESULTS, ("cells",)),
        (*RESULTS, ("cells", 0, "labels")),
        (*RESULTS, ("cells", 0, "figures", "leakage", "mean")),
    ],
)
def test_the_report_names_the_file(kind, pattern, keys, harm, refused, tmp_path):
    (file,) = shutil.copytree(FORMAT_1 / kind, tmp_path / kind).glob(pattern)
    stored = json.loads(file.read_text())
    harm(functools.reduce(operator.getitem, keys[:-1], stored), keys[-1])
    file.write_text(json.dumps(stored))
    assert f"{file} is damaged" in refused("report", tmp_path / kind)
