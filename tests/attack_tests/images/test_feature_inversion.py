"""Images from what a layer took."""

import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d
from victims import smooth_images

from attacks.attack import Budget
from attacks.images.features import invert_features
from attacks.images.scoring import psnr
from attacks.images.soft_pooling import SoftPooling
from harness import ImageInput, InputError

INPUTS = ImageInput((3, 8, 8), mean=0.5, std=0.25)


class Viewing(nn.Module):
    """Its `view` fails with channels last."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 32, 3, padding=1), nn.Linear(512, 2)

    def features(self, x):
        return max_pool2d(self.conv(x), 2).relu_().view(len(x), -1)

    def forward(self, x):
        return self.head(self.features(x))


def test_images_come_back_across_several_parts():
    model, images = Viewing(), smooth_images(18)
    found = invert_features(
        model, "head", model.features(INPUTS.normalise(images)), INPUTS, Budget(None)
    )
    assert psnr(found.pixels, images).median() > 40
    assert psnr(found.pixels, images).min() > 25


def test_an_interruption_keeps_the_images_so_far():
    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    model, images = Viewing(), smooth_images(2)
    features = model.features(INPUTS.normalise(images))
    found = invert_features(model, "head", features, INPUTS, Budget(None, interrupt))
    assert found.interrupted
    assert psnr(found.pixels, images).min() > 20


def test_features_of_another_size_are_refused():
    with pytest.raises(InputError, match="takes 512 numbers"):
        invert_features(Viewing(), "head", torch.ones(1, 5), INPUTS, Budget(None))


def pooling_gradient(pool, taken):
    pooled = pool(taken)
    push = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(0)).double()
    return torch.autograd.grad(pooled, taken, push)[0]


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d((3,), 2, 1),
        nn.MaxPool2d((2, 3), 1, dilation=2),
    ],
)
def test_cold_soft_pooling_is_max_pooling(pool):
    taken = torch.randn(2, 3, 7, 9, dtype=torch.float64, requires_grad=True)
    with SoftPooling(1e-9):
        soft = pooling_gradient(pool, taken)
    torch.testing.assert_close(soft, pooling_gradient(pool, taken))


def test_warm_soft_pooling_shares_by_a_softmax():
    taken = torch.tensor([[[[1.0, 2.0], [0.0, -1.0]]]], requires_grad=True)
    with SoftPooling(0.5):
        pooled = max_pool2d(taken, 2)
    pooled.backward()
    assert pooled.item() == 2
    torch.testing.assert_close(taken.grad.flatten(), taken.detach().flatten().softmax(0))
