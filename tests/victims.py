"""Small clients for the gradient-matching tests."""

import copy
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

from harness import ImageInput, Observation
from harness.modalities.images.examples import ImageExamples


def small_cnn(activation=nn.ReLU, channels=3, norm=False):
    first = [nn.Conv2d(channels, 8, 3, padding=1), *([nn.BatchNorm2d(8)] if norm else [])]
    return nn.Sequential(*first, activation(), nn.Flatten(), nn.Linear(512, 4)).eval()


def smooth_images(count, channels=3):
    coarse = 0.7 * torch.rand(count, 1, 3, 3) + 0.3 * torch.rand(count, channels, 3, 3)
    return interpolate(coarse, 8, mode="bicubic").clamp(0, 1)


def examples_of(count, channels=3, labels=None):
    labels = (3 - torch.arange(count)) % 4 if labels is None else labels
    inputs = ImageInput((channels, 8, 8), count, mean=0.5, std=0.25)
    return ImageExamples(smooth_images(count, channels), labels, inputs)


def gradient_victim(model, count, channels=3, labels=None, loss_fn=cross_entropy, **options):
    """An observation of one gradient, with the images and labels behind it."""
    examples, client = examples_of(count, channels, labels), copy.deepcopy(model)
    batch, labels = examples.batch()
    loss_fn(client(batch), labels).backward()
    gradient = {name: weight.grad for name, weight in client.named_parameters()}
    seen = Observation.from_gradient(model, gradient, examples.inputs, loss_fn=loss_fn, **options)
    return seen, examples.images, labels


def training_victim(model, count, training, labels=None, **options):
    """The same for a FedAvg reply."""
    examples, client = examples_of(count, labels=labels), copy.deepcopy(model)
    training.run(client, examples, secret=torch.Generator().manual_seed(0))
    seen = Observation.from_weights(model, client, examples.inputs, training, **options)
    return seen, examples.images, examples.labels


def gain(found, images):
    """The PSNR above that of flat grey, which an attacker with no update gets."""
    return score(found, images) - score(replace(found, inputs=0 * images + 0.5), images)


def score(found, images):
    """The mean PSNR after matching one to one."""
    errors = (found.inputs[None] - images[:, None]).square().mean((2, 3, 4))
    table = (-10 * errors.log10()).numpy()
    return table[linear_sum_assignment(table, maximize=True)].mean()
