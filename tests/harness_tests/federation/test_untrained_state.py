"""Tensors that do not train: constants never travel, and frozen layers stay as they are."""

import pytest
import torch
from federations import tiny, trained, weights_of
from torch import nn
from torch.nn.utils import prune

import attacks
import scenarios
from harness import InputError, LocalTraining, Observation, RunError
from harness.federation.federation import Federation
from harness.modalities.images.examples import ImageExamples

CLIP_AND_NOISE = {"defences": [{"name": "clip", "norm": 0.5}, {"name": "noise", "std": 0.05}]}
DP_SGD = {"max_examples": None, "training": {"batch_size": 200, "rule": "dp-sgd"}}


class Flat(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, images):
        return super().forward(images.flatten(1))


def holding(value, persistent=True):
    class Holding(Flat):
        def __init__(self):
            super().__init__()
            self.register_buffer("constant", value.clone(), persistent=persistent)

    return Holding


def masked(persistent):
    class Masked(holding(torch.full((8, 8), -torch.inf).triu(1), persistent)):
        def forward(self, images):
            return super().forward((images @ images.mT + self.constant).softmax(-1) @ images)

    return Masked


def with_frozen_norm(affine=True):
    norm = nn.BatchNorm2d(2, affine=affine).requires_grad_(False).eval()
    norm.running_var.fill_(4)
    return nn.Sequential(nn.Conv2d(1, 2, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(72, 10))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_model_with_an_infinite_mask_trains_and_the_mask_never_travels(persistent, tmp_path):
    settings = {"model": masked(persistent), "max_examples": None, "rounds": 5}
    run = scenarios.federate(tiny(capture={"rounds": [5], "count": 4}, **settings), tmp_path)
    seen = [Observation.load(file, model=masked(persistent)()) for file in run.observations()]
    last = run.rounds()[-1]
    assert last["accuracy"] > 0.6
    assert last["bytes_up"] == sum(len(one.payload) for one in seen)
    assert seen[0].model.constant[0, 1] == -torch.inf


@pytest.mark.parametrize("privacy", [CLIP_AND_NOISE, DP_SGD], ids=["client", "example"])
@pytest.mark.parametrize(
    "constant",
    [
        torch.ones(3),
        torch.tensor(torch.nan),
        torch.arange(3),
        torch.eye(2).bool(),
        torch.ones(1) * 1j,
    ],
    ids=lambda tensor: str(tensor.dtype),
)
def test_a_constant_changes_no_epsilon_byte_or_weight(constant, privacy, tmp_path):
    plain = scenarios.federate(tiny(model=Flat, rounds=1, **privacy), tmp_path / "a")
    run = scenarios.federate(tiny(model=holding(constant), rounds=1, **privacy), tmp_path / "b")
    (row,) = plain.rounds()
    # A model with a buffer is not batched, so its sums round differently.
    losses = {name: pytest.approx(row[name]) for name in ("loss", "train_loss")}
    assert run.rounds() == [row | losses]
    assert row["epsilon"] > 0
    expected = {**weights_of(plain), "constant": constant}
    torch.testing.assert_close(dict(weights_of(run)), expected, equal_nan=True)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"batch_norm": "local"}, DP_SGD, {"strategy": "per-fedavg"}, CLIP_AND_NOISE]
)
def test_a_frozen_norm_in_eval_mode_stays_as_it_is(settings, affine, tmp_path):
    config = tiny(model=with_frozen_norm(affine), capture={"rounds": [2]}, **settings)
    run = scenarios.federate(config, tmp_path)
    seen = Observation.load(run.observations()[0], model=with_frozen_norm(affine))
    assert weights_of(run)["1.running_var"].tolist() == seen.model[1].running_var.tolist() == [4, 4]
    assert (seen.model.training, seen.model[1].training) == (True, False)
    assert (run.rounds()[-1]["epsilon"] is not None) == (settings in (DP_SGD, CLIP_AND_NOISE))


def test_a_model_that_was_only_loaded_in_eval_mode_trains_in_train_mode(tmp_path):
    model = nn.Sequential(nn.BatchNorm2d(1), Flat()).eval()
    assert trained(tmp_path, model=model)["0.num_batches_tracked"] == 2


def test_a_write_that_changes_nothing_on_public_examples_still_counts(tmp_path):
    class Brightest(holding(torch.tensor(100.0))):
        def forward(self, images):
            if self.training:
                self.constant.clamp_(min=images.max())
            return super().forward(images)

    (row,) = scenarios.federate(
        tiny(model=Brightest, rounds=1, **CLIP_AND_NOISE), tmp_path
    ).rounds()
    assert "buffers travel" in row["no_epsilon"]


def test_a_buffer_that_the_trial_missed_is_named_and_not_dropped(tmp_path):
    class Shy(holding(torch.zeros(()))):
        def forward(self, images):
            if self.training and len(images) == 8:
                self.constant += 1
            return super().forward(images)

    with pytest.raises(RunError, match="changed the buffer 'constant'"):
        trained(tmp_path, model=Shy)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_a_reparametrised_layer_trains_and_is_attacked(wrap, tmp_path):
    model = nn.Sequential(nn.Flatten(), wrap(nn.Linear(64, 32)), nn.Tanh(), nn.Linear(32, 10))
    run = scenarios.federate(tiny(model=model, max_examples=None, rounds=4), tmp_path)
    assert run.rounds()[-1]["accuracy"] > 0.6
    examples = Federation(tiny()).draw(0, 1).subset(slice(1))
    inputs, labels = examples.batch()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    found = attacks.invert(Observation.from_gradient(model, gradient, examples.description()))
    assert (found.inputs - examples.pixels()).abs().mean() < 0.02


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))


@pytest.mark.parametrize(("strategy", "examples"), [("fedavg", 17), ("per-fedavg", 19)])
def test_a_last_batch_too_small_for_batch_norm_joins_the_one_before(strategy, examples, tmp_path):
    config = tiny(model=normed, strategy=strategy, max_examples=examples, capture={"rounds": [1]})
    run = scenarios.federate(config, tmp_path)
    assert [row["failures"] for row in run.rounds()] == [{}, {}]
    seen = Observation.load(run.observations()[0], model=normed())
    assert seen.training.schedule(examples) == [slice(0, examples)]
    own = Federation(config).draw(0, 1)
    torch.testing.assert_close(seen.training.replay(seen.model, own), seen.update)


def test_other_models_keep_their_batch_of_one_and_batches_of_one_are_refused(tmp_path):
    assert Federation(tiny(max_examples=17)).training.schedule(17) == [slice(0, 16), slice(16, 17)]
    with pytest.raises(InputError, match="batch_size: this model cannot train on one"):
        trained(tmp_path, model=normed, max_examples=1)


def test_a_billion_epochs_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"training\.epochs"):
        trained(tmp_path, training={"epochs": 10**9})
    examples = ImageExamples(
        torch.zeros(1, 1, 8, 8), torch.zeros(1).long(), Federation(tiny()).data.inputs
    )
    with pytest.raises(InputError, match=r"training\.epochs"):
        LocalTraining(epochs=10**9).run(Flat(), examples)


@pytest.mark.parametrize("privacy", [{}, CLIP_AND_NOISE])
def test_a_complex_weight_is_refused_by_name(privacy, tmp_path):
    model = Flat()
    model.phase = nn.Parameter(torch.tensor(0.7 + 0.4j))
    with pytest.raises(InputError, match="'phase' is complex"):
        trained(tmp_path, model=model, **privacy)
