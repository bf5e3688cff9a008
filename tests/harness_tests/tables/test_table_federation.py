"""Federations on tables, against scikit-learn."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import datasets, metrics
from sklearn.linear_model import LinearRegression

import scenarios
from harness import FederationConfig, Observation
from harness.data.dataset import data_root
from harness.federation.federation import Federation

ADULT = data_root() / "adult"


def test_regression_is_scored_in_the_targets_own_units(tmp_path):
    table = datasets.load_diabetes(as_frame=True, scaled=False).frame
    train, test = table[:340], table[340:]
    config = FederationConfig(
        dataset=(train, test), task="regression", clients=4, rounds=8, capture={"rounds": [1]}
    )
    run = scenarios.federate(config, tmp_path)
    federation, last = Federation(config), run.rounds()[-1]
    model = federation.new_model()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    with torch.no_grad():
        scaled = model(federation.data.inputs.encode(test))[:, 0].numpy()
    predicted = scaled * test.target.std(ddof=0) + test.target.mean()
    assert last["rmse"] == pytest.approx(metrics.root_mean_squared_error(test.target, predicted))
    assert last["mae"] == pytest.approx(metrics.mean_absolute_error(test.target, predicted))
    assert last["r2"] == pytest.approx(metrics.r2_score(test.target, predicted), abs=1e-5)
    linear = LinearRegression().fit(train.iloc[:, :-1], train.target)
    assert last["r2"] > linear.score(test.iloc[:, :-1], test.target) - 0.1

    seen = Observation.load(next((tmp_path / "observations").iterdir()))
    assert seen.inputs.columns == federation.data.inputs.columns
    assert last["table"]["columns"][0]["mean"] == pytest.approx(test.age.mean())


def test_several_labels_are_learnt(tmp_path):
    x = np.random.default_rng(0).normal(size=(500, 4))
    config = FederationConfig(dataset=(x, x[:, :3] > 0), task="multilabel", clients=2, rounds=40)
    assert scenarios.federate(config, tmp_path).rounds()[-1]["f1"] > 0.9


@pytest.mark.skipif(not ADULT.exists(), reason="UCI Adult is not in the data folder.")
@pytest.mark.filterwarnings("ignore:Categories that no test row has")
def test_uci_adult_as_it_is_shipped(tmp_path):
    dataset = {"name": ADULT / "adult.data", "test": ADULT / "adult.test", "target": -1}
    config = FederationConfig(dataset=dataset, clients=20, clients_per_round=4, rounds=5)
    last = scenarios.federate(config, tmp_path).rounds()[-1]
    assert last["table"]["classes"] == ["<=50K", ">50K"]
    assert last["accuracy"] > 0.84
