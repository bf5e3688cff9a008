"""A setting that was added since a run was stored counts as at its default."""

import pytest

from harness import FederationConfig
from scenarios.runs.same_settings import differences

GIVEN = {"defences": ["clip"], "compressor": "topk"}
PLACES = {
    "evaluate_every": lambda stored: stored.pop("evaluate_every"),
    "training": lambda stored: stored["training"]["optimizer"].pop("weight_decay"),
    "defences": lambda stored: stored["defences"][0].pop("norm"),
}


@pytest.mark.parametrize(
    ("key", "other"),
    [
        ("evaluate_every", 2),
        ("training", {"optimizer": {"weight_decay": 0.1}}),
        ("defences", [{"name": "clip", "norm": 2}]),
    ],
)
def test_a_missing_setting_equals_only_its_default(key, other):
    stored = FederationConfig(**GIVEN).model_dump(mode="json")
    PLACES[key](stored)
    assert not list(differences(stored, FederationConfig(**GIVEN)))
    changed = differences(stored, FederationConfig(**GIVEN | {key: other}))
    assert [name for name, _, _ in changed] == [key]


@pytest.mark.parametrize(
    "other", [{"defences": []}, {"defences": ["clip", "clip"]}, {"task": "regression"}], ids=str
)
def test_a_component_more_or_less_is_a_difference(other):
    configs = FederationConfig(**GIVEN), FederationConfig(**GIVEN | other)
    for stored, now in (configs, configs[::-1]):
        assert [key for key, _, _ in differences(stored.model_dump(mode="json"), now)] == [*other]
