"""Few-shot settings that cannot fit are refused before a task is sampled."""

import pytest

from harness import InputError
from scenarios import Experiment, MamlConfig

HUGE = 10**9
GRAPH = {"name": "generated-graph", "size": 140, "words": 70}
KEYS = "shots queries test_queries meta_batch steps curve_steps validation_tasks test_tasks"


@pytest.fixture(autouse=True)
def _limit(monkeypatch):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "4")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({key: HUGE}, key) for key in KEYS.split()),
        ({"steps": HUGE, "algorithm": "maml++"}, "steps"),
        ({"steps": HUGE, "algorithm": "reptile"}, "steps"),
        ({"steps": 10**4, "shots": 10**4}, "steps"),
        ({"shots": 10**5, "model": {"widths": [10**4]}}, "shots"),
        ({"model": {"widths": [HUGE]}}, "model.widths"),
    ],
)
def test_a_setting_too_large_is_named(settings, named):
    with pytest.raises(InputError, match=rf"GiB\. Lower [^.]*\b{named}\b"):
        Experiment(MamlConfig(**settings))


def test_drawings_too_large_are_refused():
    with pytest.raises(InputError, match=r"dataset\.size.*GiB"):
        Experiment(MamlConfig(dataset={"name": "omniglot", "size": 10**5}))


def test_many_steps_fit_where_memory_does_not_grow_with_them():
    config = MamlConfig(steps=10**4, shots=10**4, algorithm="fomaml")
    assert Experiment(config).learner.steps == 10**4


def test_the_command_refuses_before_it_writes(refused, tmp_path):
    assert "shots" in refused("maml", "--shots", HUGE, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_graphs_tasks_are_sized_by_the_nodes_that_they_reach():
    graph = {"name": "graph", "graph": GRAPH}
    with pytest.raises(InputError, match="Lower meta_batch"):
        Experiment(MamlConfig(dataset=graph, meta_batch=10**7))
    with pytest.raises(InputError, match=r"Adapting in 1,000 steps"):
        Experiment(MamlConfig(dataset=graph, steps=1000, model={"hidden": 1000}))
