import random

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data

from harness import GATClassifier
from harness.modalities.graphs.classifier import fitting
from harness.training.optimizers import OPTIMIZERS

STREAM = np.random.default_rng(0)
Y = np.arange(90) % 3
X = (np.eye(3, 6)[Y] + STREAM.normal(0, 0.6, (90, 6))).astype(np.float32)
EDGES = np.stack((STREAM.random((90, 90)) < np.where(Y[:, None] == Y, 0.2, 0.005)).nonzero())
KNOWN = np.where(np.arange(90) < 45, Y, -1)


def fitted(X=X, y=KNOWN, adj=EDGES, validation=None, **settings):
    classifier = GATClassifier(**{"epochs": 3, "random_state": 0} | settings)
    return classifier.fit(X, y, adj, validation=validation)


def probabilities(**settings):
    return fitted(**settings).predict_proba(X, EDGES)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"parts": 6, "parts_per_batch": 3},
        {"optimizer": "Adagrad"},
        {"optimizer": "simple"},
        {"optimizer": "sgd", "optimizer_options": {"sgd_momentum": 0.5}},
    ],
)
def test_learns_the_unlabelled_nodes(settings):
    classifier = fitted(epochs=30, **settings)
    assert classifier.score(X, np.where(KNOWN < 0, Y, -1), EDGES) > 0.9
    assert [record["epoch"] for record in classifier.history_] == list(range(1, 31))
    assert (classifier.n_features_in_, classifier.classes_.tolist()) == (6, [0, 1, 2])


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_every_factory_optimizer_lowers_the_loss(name):
    history = fitted(optimizer=name, dropout=0, feature_dropout=0).history_
    assert history[-1]["loss"] < history[0]["loss"]


def test_training_equals_a_plain_pyg_loop():
    settings = {"dropout": 0, "feature_dropout": 0, "rescale": False, "optimizer": "simple"}
    settings |= {"learning_rate": 0.5, "max_grad_norm": 0.1}
    model = fitted(epochs=1, **settings).model_
    graph = Data(x=torch.tensor(X), edge_index=torch.tensor(EDGES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(graph), torch.tensor(KNOWN), ignore_index=-1)
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    for batches in ({}, {"parts": 4, "parts_per_batch": 4}):
        ours = fitted(epochs=4, **settings, **batches).model_
        torch.testing.assert_close(ours.state_dict(), model.state_dict())


def test_prediction_of_a_larger_graph_equals_the_model_on_all_of_it():
    classifier = fitted()
    graph = Data(x=torch.randn(5000, 6), edge_index=torch.randint(5000, (2, 40_000)).unique(dim=1))
    expected = classifier.model_(graph).softmax(1).detach()
    np.testing.assert_allclose(classifier.predict_proba(graph.x, graph.edge_index), expected, 1e-5)


def test_the_unit_of_the_features_does_not_matter():
    scaled = fitted(X * 1024).predict_proba(X * 1024, EDGES)
    np.testing.assert_allclose(scaled, probabilities(), 1e-5)


def test_only_counts_get_rows_of_length_one():
    counts = np.random.default_rng(1).poisson(0.1, (90, 40))
    unit = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1)
    expected = fitted(unit, normalize=False).predict_proba(unit, EDGES)
    np.testing.assert_allclose(fitted(counts).predict_proba(counts, EDGES), expected, 1e-4)
    assert not fitted(-counts).normalized_
    assert not fitted(counts + 1).normalized_


@pytest.mark.parametrize("parts", [1, 4])
def test_last_node_without_edges_is_trained_on_and_predicted(parts):
    features = np.vstack([np.pad(X, [(0, 0), (0, 1)]), 3 * np.eye(7)[-1]])
    settings = {"parts": parts, "learning_rate": 0.05, "dropout": 0, "feature_dropout": 0}
    classifier = fitted(features, [*KNOWN, 3], epochs=25, **settings)
    assert classifier.predict(features, EDGES)[90] == 3


@pytest.mark.parametrize("settings", [{}, {"parts": 5, "validation_fraction": 0.2}])
def test_random_state_alone_decides_and_global_generators_are_left_alone(settings):
    def states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return random.getstate(), repr(numpy_state), torch.get_rng_state().tolist()

    before = states()
    first = probabilities(**settings)
    others = [probabilities(random_state=state, **settings) for state in (1, None, None)]
    assert states() == before
    torch.manual_seed(99)
    with torch.no_grad():
        np.testing.assert_array_equal(probabilities(**settings), first)
    assert len({result.tobytes() for result in (first, *others)}) == 4


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden": 3},
        {"heads": 3},
        {"negative_slope": 0.5},
        {"dropout": 0.1},
        {"feature_dropout": 0.1},
        {"normalize": True},
        {"rescale": False},
        {"learning_rate": 0.1},
        {"weight_decay": 0.0},
        {"optimizer_options": {"adam_beta1": 0.5}},
        {"max_grad_norm": 0.01},
        {"parts": np.int64(7)},
        {"parts_per_batch": 3},
        {"recursive": True},
        {"validation_fraction": 0.3},
    ],
)
def test_every_setting_changes_the_fit(setting):
    assert not np.array_equal(probabilities(**{"parts": 6} | setting), probabilities(parts=6))


def test_early_stopping_keeps_the_best_epoch_and_never_trains_on_validation_labels():
    held_out = np.arange(90) >= 45
    wrong = np.where(held_out, (Y + (np.arange(90) % 2)) % 3, Y)
    classifier = fitted(y=wrong, validation=held_out, epochs=200, patience=4)
    losses = [record["validation_loss"] for record in classifier.history_]
    assert classifier.best_epoch_ == np.argmin(losses) + 1 == len(losses) - 4
    kept = classifier.predict_proba(X, EDGES)
    assert -np.log(kept[held_out, wrong[held_out]]).mean() == pytest.approx(min(losses), rel=1e-5)
    np.testing.assert_array_equal(kept, probabilities(epochs=classifier.best_epoch_))


def test_large_graph_gets_cluster_batches_and_a_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "WHOLE_GRAPH_EDGES", 100)
    monkeypatch.setattr(fitting, "PART_EDGES", (EDGES[0] != EDGES[1]).sum() // 8 + 11)
    np.testing.assert_array_equal(probabilities(cache_dir=tmp_path), probabilities(parts=8))
    assert len(list(tmp_path.iterdir())) == 1


def test_fits_without_a_random_state_share_a_cached_partition(tmp_path):
    first, second = (probabilities(parts=4, cache_dir=tmp_path, random_state=None) for _ in "ab")
    assert len(list(tmp_path.iterdir())) == 1
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("kind", [int, np.uint8, float])
def test_validation_mask_of_zeros_and_ones_is_no_list_of_nodes(kind):
    mask = np.isin(np.arange(90), range(30, 45))
    assert fitted(validation=mask.astype(kind)).history_ == fitted(validation=mask).history_


def test_verbose_prints_each_epoch(capsys):
    fitted()
    assert capsys.readouterr().out == ""
    loss = fitted(verbose=True).history_[2]["loss"]
    assert capsys.readouterr().out.splitlines()[2].startswith(f"epoch 3: loss {loss:.4f}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"dropout": 1}, "dropout"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"optimizer": "adagard"}, "Did you mean 'adagrad'"),
        ({"optimizer": "simple", "weight_decay": 0.1}, "weight_decay.*cannot honour"),
        ({"optimizer_options": {"learning_rate": 1}}, "setting of the classifier"),
        ({"optimizer": "sgd", "learning_rate": 1e30}, "not finite in epoch 2"),
        ({"parts": 91}, "more than the graph's 90 nodes"),
        ({"parts_per_batch": 2}, "parts_per_batch"),
        ({"patience": 3}, "needs validation_fraction"),
        ({"validation": [60]}, "node 60 has no label"),
        ({"validation": [90]}, "between 0 and 89"),
        ({"validation": KNOWN >= 0}, "none is left"),
        ({"validation": [1], "validation_fraction": 0.1}, "not both"),
        ({"validation_fraction": 0.001}, "no node"),
        ({"random_state": "one"}, "random_state"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fitted(**settings)


@pytest.mark.parametrize("setting", [{"recursive": True}, {"n_neighbors": 3}])
def test_setting_without_effect_warns(setting):
    with pytest.warns(UserWarning, match=f"{next(iter(setting))} has no effect"):
        fitted(**setting)


def test_learns_cora(public_data):
    cora = read_planetoid_data(str(public_data("Cora") / "raw"), "cora")
    classifier = GATClassifier(random_state=0)
    classifier.fit(cora.x, cora.y.where(cora.train_mask, -1), cora.edge_index)
    assert classifier.score(cora.x, cora.y.where(cora.val_mask, -1), cora.edge_index) > 0.78
