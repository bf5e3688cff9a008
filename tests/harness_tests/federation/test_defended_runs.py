"""The published defences in federations, audits and studies."""

import pytest
import torch
from federations import tiny, trained, weights_of
from sklearn.datasets import load_diabetes
from torch import nn
from torch_geometric.data import Data

import harness
import scenarios
from harness import InputError, Observation, contracts
from harness.federation.federation import Federation
from harness.models.penalties import add_penalty
from scenarios.runs.captures import load_observation
from scenarios.studies.cells import expand

PRECODE = {"name": "precode", "size": 8}
PUBLISHED = {"soteria": "soteria", "precode": PRECODE, "mixup": "mixup", "prune": "prune"}
each_defence = pytest.mark.parametrize("defence", PUBLISHED.values(), ids=PUBLISHED)
DP_SGD = {"training": {"rule": "dp-sgd"}, "max_examples": None}


@each_defence
@pytest.mark.filterwarnings("ignore:Clients run one by one")
def test_a_resumed_vectorised_run_is_the_unbroken_sequential_one(tmp_path, defence):
    trained(tmp_path / "a", defences=[defence], rounds=1, engine="vectorised")
    config = tiny(defences=[defence], engine="vectorised")
    resumed = weights_of(scenarios.federate(config, tmp_path / "a", resume=True))
    unbroken = trained(tmp_path / "b", defences=[defence], engine="sequential")
    torch.testing.assert_close(resumed, unbroken)
    assert not unbroken["0.weight"].equal(trained(tmp_path / "c")["0.weight"])


def test_all_four_compose_on_a_table_under_maml(tmp_path):
    settings = {"dataset": load_diabetes(as_frame=True).frame, "task": "regression", "model": "mlp"}
    config = tiny(**settings, defences=[*PUBLISHED.values()], strategy="per-fedavg", rounds=1)
    (row,) = scenarios.federate(config, tmp_path).rounds()
    assert not row["failures"]
    assert row["rmse"] < 100


def test_precodes_observation_and_model_open_again(tmp_path):
    config = tiny(defences=[PRECODE], capture={"rounds": [1], "clients": [0]})
    run, federation = scenarios.federate(config, tmp_path), Federation(config)
    seen = Observation.load(run.observations()[0])
    torch.testing.assert_close(seen.model.state_dict(), federation.new_model().state_dict())
    assert "6.bottleneck.encoder.weight" in seen.update

    model = config.defences[0].defend_model(config.model.build(seen.inputs, 10), seen.inputs)
    model.load_state_dict(weights_of(run))
    images, labels = federation.data.test_examples().batch()
    loss = nn.functional.cross_entropy(model.eval()(images), labels)
    assert loss.item() == pytest.approx(run.rounds()[-1]["loss"])


def test_a_victim_in_eval_mode_still_samples_the_bottleneck(command, tmp_path):
    defences = 'defences=[{name="precode", size=8}]'
    settings = "--dataset", "digits", "--model", "convnet", "--seconds", 0.1
    command("invert", *settings, "--set", defences, "--out", tmp_path)
    seen = Observation.load(scenarios.RunFolder(tmp_path).observations()[0])
    images = torch.rand(2, *seen.inputs.shape)
    assert not seen.model[1].training
    assert not seen.model(images).equal(seen.model(images))


def test_a_penalty_is_never_lost_to_vectorising(tmp_path):
    class Quiet(nn.Module):
        def forward(self, scores):
            add_penalty(1e-4 * scores.square().mean())
            return scores

    class Penalised(harness.Defence):
        def defend_model(self, model, inputs):
            return nn.Sequential(model, Quiet())

    contracts.check_defence(Penalised())
    with pytest.warns(UserWarning, match="adds a penalty"):
        trained(tmp_path, defences=[Penalised()], engine="vectorised", rounds=1)


@each_defence
def test_dp_sgd_keeps_its_epsilon_only_where_no_defence_sees_the_batch(defence):
    def spent(defences):
        guarantees = Federation(tiny(defences=defences, **DP_SGD)).guarantees
        return guarantees.spent(torch.ones(4).long().numpy(), 1)

    found = spent([defence])
    if defence in ("soteria", "mixup"):
        assert (found["epsilon"], "whole batches" in found["no_epsilon"]) == (None, True)
    else:
        assert found["epsilon"] == spent([])["epsilon"] > 0


@pytest.mark.parametrize(
    ("defence", "cause"),
    [("soteria", "not nodes"), ("mixup", "not nodes"), ("precode", "has none")],
)
def test_a_graphs_nodes_are_refused_before_any_client_runs(defence, cause):
    with pytest.raises(InputError, match=f"defences: {defence} .*{cause}"):
        Federation(harness.FederationConfig(dataset="generated-graph", defences=[defence]))


def test_precode_and_pruning_defend_whole_graphs(tmp_path):
    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(x=torch.rand(2, 3), edge_index=edges, y=at % 2) for at in range(20)]
    config = harness.FederationConfig(
        dataset=graphs, clients=2, rounds=1, defences=[PRECODE, "prune"], capture={"rounds": [1]}
    )
    seen = Observation.load(scenarios.federate(config, tmp_path).observations()[0])
    assert seen.update["head.bottleneck.encoder.weight"].count_nonzero() == 52


def test_mixup_of_single_examples_is_pointed_out():
    (caveat,) = Federation(tiny(defences=["mixup"], max_examples=1)).caveats
    assert "'mixup' does nothing" in caveat


def test_a_study_gives_them_one_control():
    control, *cells = expand(scenarios.StudyConfig(grid={"defence": [*PUBLISHED]}))
    assert [(cell.labels["defence"], cell.control) for cell in cells] == [
        (name, control) for name in PUBLISHED
    ]


def own_model(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(10, classes))


def test_a_users_model_is_passed_to_an_audit_as_it_was_to_the_federation(tmp_path):
    settings = {"dataset": load_diabetes(as_frame=True).frame, "task": "regression", "rounds": 1}
    config = tiny(**settings, model=own_model, defences=[PRECODE], capture={"rounds": [1]})
    file = scenarios.federate(config, tmp_path).observations()[0]
    defended = config.defences[0].defend_model(own_model(1), harness.TableInput(10))
    for model in (own_model, own_model(1), defended):
        assert "1.bottleneck.encoder.weight" in load_observation(file, model).update
