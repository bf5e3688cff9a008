import pytest
import torch
from graph_victims import CLASSES, WORDS, observe, observe_training, private_graph

from attacks import node_membership
from attacks.graphs.client.evidence import read_evidence
from attacks.graphs.nodes.features import recover_features
from attacks.graphs.nodes.peeling import completed
from attacks.graphs.row_space import read_row_space
from harness.channel.channel import Channel
from harness.core.errors import InputError
from harness.modalities.graphs.gat import GAT
from harness.training.local import LocalTraining


def recovered(observation):
    space = read_row_space(observation, read_evidence(observation))
    found = recover_features(space, lambda cost: False)
    return space, found, space.widened(found.rows, observation.inputs.num_features).float()


def share_found(rows, features):
    wanted = features / features.amax(1, keepdim=True)
    return float(((rows[:, None] - wanted).abs().amax(2).amin(0) < 1e-2).float().mean())


@pytest.mark.parametrize("kind", ["binary", "normalised", "weighted"])
def test_sparse_rows_come_back_up_to_their_scale(kind):
    features, *rest = private_graph(16)
    if kind == "weighted":
        features = features * (0.3 + torch.rand_like(features))
    if kind == "normalised":
        features = features / features.sum(1, keepdim=True)
    space, found, rows = recovered(observe(GAT(WORDS, CLASSES, dropout=0), features, *rest))
    assert (space.rank, found.route, share_found(rows, features)) == (16, "sparse basis", 1)
    assert space.words.equal(features.any(0).nonzero()[:, 0])


def test_a_node_needs_no_word_of_its_own():
    features, *rest = private_graph(10)
    features[0] = features[1:].any(0) & (torch.arange(WORDS) % 7 == 0)
    _, _, rows = recovered(observe(GAT(WORDS, CLASSES, dropout=0), features, *rest))
    assert share_found(rows, features) == 1


@pytest.mark.parametrize(
    ("settings", "defences"),
    [
        ({"batch_size": None, "epochs": 5}, []),
        ({"batch_size": 3}, []),
        ({"batch_size": None}, [{"name": "clip", "norm": 0.01}]),
    ],
)
def test_rank_and_words_survive_local_steps_with_decay_and_dropout(settings, defences):
    graph = private_graph(10)
    training = LocalTraining(optimizer={"learning_rate": 0.5, "weight_decay": 0.01}, **settings)
    channel = Channel(defences=defences)
    seen = observe_training(GAT(WORDS, CLASSES), training, *graph, channel=channel)
    space, _, rows = recovered(seen)
    assert (space.rank, share_found(rows, graph[0])) == (10, 1)
    assert space.words.equal(graph[0].any(0).nonzero()[:, 0])


@pytest.mark.parametrize(
    "channel",
    [
        Channel(compressor={"name": "quantize", "bits": 8}),
        Channel(compressor={"name": "topk", "ratio": 0.6}),
        Channel(defences=[{"name": "noise", "std": 2e-4}]),
    ],
)
def test_words_survive_a_mildly_lossy_channel(channel):
    graph = private_graph()
    _, _, rows = recovered(observe(GAT(WORDS, CLASSES, dropout=0), *graph, channel=channel))
    assert share_found(rows, graph[0]) > 0.8


def test_what_top_k_left_out_is_estimated():
    graph, model = private_graph(), GAT(WORDS, CLASSES, dropout=0)
    channel = Channel(compressor={"name": "topk", "ratio": 0.36})
    whole, cut = (recovered(observe(model, *graph, channel=c))[0] for c in (None, channel))
    assert cut.truncated
    assert cut.words.equal(whole.words)
    filled = torch.from_numpy(completed(cut.columns.numpy(), lambda cost: False))
    errors = [
        (m / m.norm() - whole.columns / whole.columns.norm()).norm() for m in (filled, cut.columns)
    ]
    assert errors[0] < errors[1]


def test_more_nodes_than_units_are_peeled():
    _, *rest = private_graph(22)
    features = (torch.rand(22, 1500) < 0.006).float()
    features[:, :44] = torch.eye(22).repeat(1, 2)
    space, found, rows = recovered(observe(GAT(1500, CLASSES, 4, 4, dropout=0), features, *rest))
    assert (space.rank, space.saturated, found.route) == (16, True, "peeling")
    assert share_found(rows, features) == 1


def test_continuous_features_give_their_span_and_their_membership():
    _, *rest = private_graph()
    features = torch.randn(7, WORDS)
    seen = observe(GAT(WORDS, CLASSES, dropout=0), features, *rest)
    space, found, _ = recovered(seen)
    assert (space.rank, found.route) == (7, "span")
    assert node_membership(seen, features).min() > 0.999
    assert node_membership(seen, torch.randn(50, WORDS)).max() < 0.3


@pytest.mark.parametrize(
    ("candidates", "cause"),
    [(torch.ones(2, 3), "160 features"), (torch.full((1, WORDS), torch.nan), "NaN")],
)
def test_bad_candidates_are_refused(candidates, cause):
    with pytest.raises(InputError, match=cause):
        node_membership(observe(GAT(WORDS, CLASSES), *private_graph()), candidates)
