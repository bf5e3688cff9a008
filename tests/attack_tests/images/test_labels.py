import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from attacks.images.gradients import mean_gradient
from attacks.images.head import find_head
from attacks.images.labels import recover_labels
from harness import ImageInput, InputError, LocalTraining, Observation
from harness.channel.channel import Channel
from harness.modalities.images.examples import ImageExamples

SHAPE = (3, 8, 8)
REPEATED = torch.tensor([4, 1, 1, 7, 1, 4, 9, 0])


def body(*extra):
    return nn.Conv2d(3, 8, 3), *extra, nn.ReLU(), nn.Flatten()


def cnn(*extra, bias=True):
    return nn.Sequential(*body(*extra), nn.Linear(288, 10, bias=bias))


class HeadDeclaredFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd_name = nn.Linear(10, 10)
        self.hidden = nn.Linear(192, 10)
        self.unused = nn.Linear(10, 10)

    def forward(self, images):
        features = self.hidden(images.flatten(1)).sigmoid()
        logits = self.odd_name(input=features) / 2
        self.unused(features)
        return logits.log_softmax(1)


def convolutional_head():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 10, 1), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten())


def observe(model, labels, channel=None, **training):
    inputs = ImageInput(SHAPE, len(labels), 0.5, 0.5)
    examples = ImageExamples(torch.rand(len(labels), *SHAPE), labels, inputs)
    training = LocalTraining(**{"optimizer": {"learning_rate": 0.01}} | training)
    after = copy.deepcopy(model)
    training.run(after, examples, secret=torch.default_generator)
    channel = Channel(**channel or {})
    return Observation.from_weights(model, after, inputs, training, channel=channel), examples


def labels_of(observation):
    return recover_labels(observation, observation.inputs).tolist()


HEADS = [
    (cnn, "3"),
    (lambda: cnn(bias=False), "3"),
    (HeadDeclaredFirst, "odd_name"),
    (convolutional_head, "2"),
]


@pytest.mark.parametrize(("build", "name"), HEADS)
def test_the_head_is_found_by_structure_and_gives_the_labels(build, name):
    model = build()
    assert find_head(model, ImageInput(SHAPE)).name == name
    for labels in (torch.tensor([6]), REPEATED):
        assert labels_of(observe(model, labels)[0]) == sorted(labels.tolist())


def test_a_layer_with_an_activation_after_it_is_no_head():
    assert find_head(nn.Sequential(*cnn(), nn.ReLU(inplace=True)), ImageInput(SHAPE)) is None


def test_one_label_is_read_without_a_bias_from_features_of_either_sign():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10, bias=False))
    for label in range(10):
        assert labels_of(observe(model, torch.tensor([label]))[0]) == [label]


SGD = {"learning_rate": 0.002, "sgd_momentum": 0.5, "weight_decay": 0.5}
MESSAGES = {
    "steps": {"batch_size": 2, "epochs": 2, "optimizer": {"learning_rate": 0.002}},
    "momentum and decay": {"batch_size": 4, "epochs": 3, "optimizer": SGD, "proximal_mu": 1.0},
    "clipped": {"channel": {"defences": [{"name": "clip", "norm": 1e-4}]}},
    "noised": {"channel": {"defences": [{"name": "noise", "std": 2e-4}]}},
    "top-k": {"channel": {"compressor": {"name": "topk", "ratio": 0.3}}},
    "quantised": {"channel": {"compressor": {"name": "quantize", "bits": 4}}},
}


@pytest.mark.parametrize("message", MESSAGES)
def test_counts_survive_real_messages(message):
    assert labels_of(observe(cnn(), REPEATED, **MESSAGES[message])[0]) == sorted(REPEATED.tolist())


@pytest.mark.parametrize(
    "message",
    [{"optimizer": {"optimizer": "adam"}}, {"channel": {"compressor": "sign"}}],
    ids=["adam", "sign"],
)
def test_signs_alone_give_one_label_and_the_classes_of_a_batch(message):
    assert labels_of(observe(cnn(), torch.tensor([3]), **message)[0]) == [3]
    assert set(labels_of(observe(cnn(), REPEATED[:4], **message)[0])) == {1, 4, 7}


def test_train_mode_batch_norm_and_nothing_is_changed():
    observation, _ = observe(cnn(nn.BatchNorm2d(8)).train(), REPEATED)
    state, generator = copy.deepcopy(observation.model.state_dict()), torch.get_rng_state()
    assert labels_of(observation) == sorted(REPEATED.tolist())
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(observation.model.state_dict(), state, rtol=0, atol=0)


def test_a_confident_model_still_shows_its_classes():
    model = cnn()
    model[3].weight.data *= 15
    assert labels_of(observe(model, torch.tensor([5]))[0]) == [5]
    assert labels_of(observe(model, torch.tensor([2, 5, 8]))[0]) == [2, 5, 8]


def test_the_optimizer_is_undone():
    model = cnn().double()
    inputs = ImageInput(SHAPE, 2)
    examples = ImageExamples(torch.rand(2, *SHAPE).double(), REPEATED[:2], inputs)
    training = LocalTraining(epochs=3, optimizer=SGD | {"learning_rate": 1e-7})
    after = copy.deepcopy(model)
    training.run(after, examples)
    observation = Observation.from_weights(model, after, inputs, training)
    cross_entropy(model(examples.images), examples.labels).backward()
    found = mean_gradient(observation, "3.weight", 2, observation.update)
    torch.testing.assert_close(found, model[3].weight.grad, atol=1e-5, rtol=0)


def test_unreadable_labels_are_refused_with_the_cause():
    model = cnn()
    gradient = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    with pytest.raises(InputError, match="not cross-entropy"):
        labels_of(Observation.from_gradient(model, gradient, ImageInput(SHAPE), loss_fn=mse_loss))
    with pytest.raises(InputError, match="leaves out"):
        labels_of(Observation.from_gradient(model, {"0.bias": torch.ones(8)}, ImageInput(SHAPE)))
