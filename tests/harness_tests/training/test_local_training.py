import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from harness import ImageInput, LocalTraining
from harness.modalities.images.examples import ImageExamples


@pytest.fixture
def model():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers).double()


@pytest.fixture
def examples():
    images = torch.rand(7, 1, 4, 4, dtype=torch.float64)
    return ImageExamples(images, torch.arange(7) % 3, ImageInput((1, 4, 4), mean=0.5, std=0.5))


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_run_is_an_ordinary_training_loop(model, examples, mu):
    reference, start = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.5)
    for rows in torch.arange(7).split(4) * 2:
        optimizer.zero_grad()
        loss = cross_entropy(reference(examples.images[rows] * 2 - 1), examples.labels[rows])
        pairs = zip(reference.parameters(), start.parameters(), strict=True)
        (loss + mu / 2 * sum((w - w0).square().sum() for w, w0 in pairs)).backward()
        optimizer.step()

    settings = {"learning_rate": 0.1, "sgd_momentum": 0.5}
    LocalTraining(optimizer=settings, batch_size=4, epochs=2, proximal_mu=mu).run(model, examples)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_replay_gives_the_clients_update(model, examples, mu):
    settings = {"sgd_momentum": 0.5, "weight_decay": 0.1}
    training = LocalTraining(optimizer=settings, batch_size=4, epochs=2, proximal_mu=mu)
    replayed = training.replay(model, examples)
    start = copy.deepcopy(model.state_dict())
    training.run(model, examples)
    update = {name: start[name] - weight for name, weight in model.named_parameters()}
    torch.testing.assert_close(replayed, update)


def test_replay_is_differentiable_by_the_images(model, examples):
    training = LocalTraining(batch_size=4)

    def size(images):
        update = training.replay(model, ImageExamples(images, examples.labels, examples.inputs))
        return sum(tensor.square().sum() for tensor in update.values())

    images, step = examples.images.requires_grad_(), 1e-6 * torch.randn_like(examples.images)
    (slope,) = torch.autograd.grad(size(images), images)
    difference = (size(images + step) - size(images - step)) / 2
    assert (slope * step).sum().item() == pytest.approx(difference.item(), rel=1e-5)
