"""A table with no name holds settings of the default component, wherever it is written."""

import json

import pytest

import scenarios
from harness import FederationConfig, InputError
from harness.core.settings import laid_over
from scenarios.cli.settings import gather
from scenarios.studies.cells import expand
from scenarios.victims.config import VictimsConfig

GRAPH = {"dataset": "generated-graph"}


@pytest.mark.parametrize(
    ("config", "others", "key", "name", "table"),
    [
        (FederationConfig, {}, "model", "cnn", {"width": 8}),
        (FederationConfig, {}, "dataset", "digits", {}),
        (FederationConfig, {}, "strategy", "fedavg", {}),
        (FederationConfig, {}, "partition", "iid", {}),
        (FederationConfig, {}, "compressor", "dense", {}),
        (FederationConfig, GRAPH, "model", "gat", {"heads": 2}),
        (FederationConfig, GRAPH, "partition", "metis", {"recursive": True}),
        (VictimsConfig, {}, "model", "cnn", {"width": 8}),
        (VictimsConfig, {}, "dataset", "photos", {"size": 16}),
        (VictimsConfig, GRAPH, "model", "gat", {"heads": 2}),
        (scenarios.MamlConfig, {}, "model", "mlp", {"widths": [8]}),
        (scenarios.MamlConfig, {"dataset": "omniglot"}, "model", "conv4", {"widths": [8] * 4}),
    ],
)
def test_a_table_with_no_name_is_the_defaults(config, others, key, name, table):
    found = config(**others, **{key: table}).model_dump(mode="json")
    assert found[key].items() >= {"name": name, **table}.items()
    assert found == config(**others, **{key: {"name": name, **table}}).model_dump(mode="json")


@pytest.mark.parametrize(
    "arguments",
    [("federate", "--rounds", 1, "--max-examples", 1), ("invert", "--seconds", 0.05)],
)
def test_set_reaches_the_default_model(arguments, command, tmp_path):
    command(*arguments, "--set", "model.width=3", "--out", tmp_path)
    model = json.loads((tmp_path / "config.json").read_text())["model"]
    assert (model["name"], model["width"]) == ("cnn", 3)


@pytest.mark.parametrize(
    ("text", "overrides", "labels"),
    [
        ("title = 'a'", ["federation.model.width=3"], ["cnn width=3"]),
        ("grid.model = [{width = 3}, {width = 4}]", [], ["cnn width=3", "cnn width=4"]),
    ],
)
def test_a_study_sets_the_default_model(text, overrides, labels, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    study = scenarios.StudyConfig(**gather(tmp_path / "study.toml", {}, overrides))
    assert [cell.labels["model"] for cell in expand(study)] == labels


def test_a_setting_that_the_default_lacks_names_the_default():
    with pytest.raises(InputError, match=r"partition\.alpha: no such setting.*here is 'iid'"):
        FederationConfig(partition={"alpha": 0.1})


def test_a_default_rate_goes_with_its_optimizer_and_the_users_own_stays():
    def rate(**settings):
        return FederationConfig(**GRAPH, **settings).training.optimizer.learning_rate

    assert rate(training={"optimizer": "SGD"}) == 2
    assert rate(training={"optimizer": "adam"}) == 0.001
    stored = {"training": {"optimizer": {"optimizer": "sgd", "learning_rate": 0.5}}}
    assert rate(**gather(None, {"training.optimizer.optimizer": "adam"}, None, stored)) == 0.5


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        ({"name": "a_b.npz", "white": 9}, "ab.npz", "ab.npz"),
        ({"name": "topk", "ratio": 0.5}, {"name": "randk"}, {"name": "randk"}),
        ({"first_order": True}, "maml", {"name": "maml", "first_order": True}),
        ({"holdout": 0.5}, "none", "none"),
    ],
)
def test_what_a_name_keeps(lower, upper, expected):
    assert laid_over(lower, upper) == expected


def test_a_list_takes_no_settings():
    with pytest.raises(InputError, match=r"grid\.model: this is a list"):
        gather(None, {"grid.model": ["cnn", "mlp"]}, ["grid.model.width=8"])
