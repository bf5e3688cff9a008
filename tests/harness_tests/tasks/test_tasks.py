"""Tasks against torch's losses and scikit-learn's metrics, alone and in a federation."""

import pytest
import torch
from federations import tiny, weights_of
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import harness
import scenarios
from harness import TASKS, InputError, Observation
from harness.federation.federation import Federation

TARGETS = {
    "regression": lambda images: 1000 + 500 * images[:, 0, :4].mean((1, 2)),
    "multilabel": lambda images: (images[:, 0, 3, 2:5] > 0.5).float(),
    "binary": lambda images: (images[:, 0, 3, 3] > 0.5).long(),
}


class Relabelled(harness.Dataset):
    """Digits, with targets that are read off their pixels."""

    kind: str

    def load(self, root):
        digits = harness.DATASETS.build("digits").load(root)
        parts = [(p.pixels(), TARGETS[self.kind](p.pixels())) for p in (digits.train, digits.test)]
        return harness.ImageData.of(*parts, ["dark", "light"] if self.kind == "binary" else [])


def run_of(kind, folder, **settings):
    usual = {"model": {"name": "mlp", "widths": [16]}, "max_examples": None, "rounds": 4}
    config = tiny(dataset=Relabelled(kind=kind), **{"task": kind} | usual | settings)
    run, federation = scenarios.federate(config, folder), Federation(config)
    model = federation.new_model().eval()
    model.load_state_dict(weights_of(run))
    inputs, targets = federation.data.test_examples().batch()
    return run, model(inputs), targets


def test_regression_trains_on_scaled_targets_and_scores_in_their_units(tmp_path):
    run, outputs, targets = run_of("regression", tmp_path)
    (mean,), (std,) = (run.provenance()["task"][key] for key in ("mean", "std"))
    assert (mean, std) == pytest.approx((targets.numpy().mean(), targets.numpy().std()))
    found, last = outputs[:, 0].detach() * std + mean, run.rounds()[-1]
    assert last["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, found), rel=1e-3)
    assert last["mae"] == pytest.approx(metrics.mean_absolute_error(targets, found), rel=1e-3)
    assert last["r2"] == pytest.approx(metrics.r2_score(targets, found), rel=1e-3)
    assert last["loss"] == pytest.approx((last["rmse"] / std) ** 2, rel=1e-3)
    assert (last["accuracy"], last["r2"] > 0.9) == (None, True)
    assert "RMSE by round" in scenarios.write_report(run).read_text(encoding="utf-8")


def test_binary_has_one_output(tmp_path):
    run, outputs, targets = run_of("binary", tmp_path)
    (logits,), last = outputs.detach().T, run.rounds()[-1]
    assert last["accuracy"] == pytest.approx(metrics.accuracy_score(targets, logits > 0))
    assert last["auc"] == pytest.approx(metrics.roc_auc_score(targets, logits))
    assert last["loss"] == pytest.approx(metrics.log_loss(targets, logits.sigmoid()), rel=1e-4)
    assert last["auc"] > 0.9


def test_multilabel_scores_all_labels_at_once(tmp_path):
    run, outputs, targets = run_of("multilabel", tmp_path)
    last = run.rounds()[-1]
    assert last["f1"] == pytest.approx(metrics.f1_score(targets, outputs > 0, average="micro"))
    assert last["accuracy"] == pytest.approx(1 - metrics.hamming_loss(targets, outputs > 0))
    assert last["loss"] == pytest.approx(
        F.binary_cross_entropy_with_logits(outputs, targets).item()
    )
    assert last["f1"] > 0.8


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("training", [{}, {"rule": "per-fedavg"}], ids=["plain", "per-fedavg"])
def test_an_observation_records_the_loss_that_was_used(kind, training, tmp_path):
    settings = {"rounds": 1, "max_examples": 6, "capture": {"rounds": [1]}, "training": training}
    config = tiny(dataset=Relabelled(kind=kind), task=kind, personalisation={}, **settings)
    run, federation = scenarios.federate(config, tmp_path), Federation(config)
    seen = Observation.load(run.observations()[0])
    assert seen.loss_fn == federation.task
    torch.testing.assert_close(seen.replay(federation.draw(0, 1)), seen.update)
    assert run.rounds()[0][f"personal_{federation.metrics[0]}"] > 0


@pytest.mark.parametrize("kind", TARGETS)
def test_dp_sgd_takes_any_task(kind, tmp_path):
    training = {"batch_size": 100, "rule": "dp-sgd"}
    (row,) = run_of(kind, tmp_path, rounds=1, training=training)[0].rounds()
    assert (row["epsilon"] > 0, row["failures"]) == (True, {})


class Penalised(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, images):
        scores = super().forward(images.flatten(1))
        return scores, scores.square().mean()


class WithPenalty(TASKS["classification"]):
    def loss(self, outputs, targets):
        return super().loss(outputs[0], targets) + 0.5 * outputs[1]

    def predictions(self, outputs):
        return outputs[0]


def test_a_models_auxiliary_loss_is_trained_on_and_must_be_passed_to_load(tmp_path):
    config = tiny(model=Penalised, task=WithPenalty(), rounds=2, capture={"rounds": [2]})
    (file,) = scenarios.federate(config, tmp_path).observations()
    with pytest.raises(InputError, match="loss of its own"):
        Observation.load(file, model=Penalised())
    seen = Observation.load(file, model=Penalised(), loss_fn=WithPenalty())
    inputs, labels = Federation(config).draw(0, 2).batch()
    scores, penalty = seen.model(inputs)
    (F.cross_entropy(scores, labels) + 0.5 * penalty).backward()
    torch.testing.assert_close(seen.update["weight"], 0.1 * seen.model.weight.grad)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dataset": Relabelled(kind="regression")}, 'Choose "regression"'),
        ({"task": "binary"}, "needs two classes, and there are 10"),
        ({"task": "multilabel"}, "row of zeros and ones"),
        ({"dataset": "photos", "task": "regression"}, "classes such as"),
        ({"task": "regression", "model": lambda: Penalised()}, "returns a tuple"),
        (
            {"task": "regression", "model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 2))},
            "one number for each target",
        ),
        ({"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 1))}, 'task = "binary"'),
    ],
)
def test_a_task_that_does_not_fit_is_refused_before_training(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        scenarios.federate(tiny(**settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_minus_a_hundred_is_an_ordinary_regression_target():
    task, targets = TASKS.build("regression"), torch.tensor([-100.0, 0.0])
    assert task.loss(torch.zeros(2, 1), targets) == 5000
    assert task.fitted(targets).mean == (-50,)


def test_binary_skips_a_graphs_unlabelled_nodes():
    logits, labels = torch.randn(4, 1), torch.tensor([1, -100, 0, -100])
    expected = F.binary_cross_entropy_with_logits(logits[::2, 0], labels[::2].float())
    torch.testing.assert_close(TASKS.build("binary").loss(logits, labels), expected)


def test_many_whole_numbers_are_not_taken_for_classes_without_a_word(tmp_path):
    class Ages(harness.Dataset):
        def load(self, root):
            ages = torch.arange(1000) % 200
            return harness.ImageData.split(torch.rand(1000, 1, 2, 2), ages, [*map(str, range(200))])

    with pytest.warns(UserWarning, match="taken for 200 classes"):
        run = scenarios.federate(tiny(dataset=Ages()), tmp_path / "a")
    assert "taken for 200 classes" in scenarios.write_report(run).read_text(encoding="utf-8")
    named = scenarios.federate(tiny(dataset=Ages(), task="classification"), tmp_path / "b")
    assert "caveats" not in named.rounds()[0]


def test_a_run_is_not_resumed_with_another_task(tmp_path):
    scenarios.federate(tiny(), tmp_path)
    with pytest.raises(InputError, match="task was"):
        scenarios.federate(tiny(task="regression", rounds=3), tmp_path, resume=True)
