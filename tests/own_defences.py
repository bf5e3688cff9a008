"""Defences as their authors would write them: `apply`, and nothing to help an attacker."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from harness import Defence


class Each(Defence):
    """Calls `change(tensor, generator)` on each tensor."""

    change: Callable

    def apply(self, update, generator):
        return {name: self.change(tensor, generator) for name, tensor in update.items()}


class Whole(Each):
    """Calls it on all of them as one vector."""

    def apply(self, update, generator):
        flat = self.change(torch.cat([t.flatten() for t in update.values()]), generator)
        parts = flat.split([tensor.numel() for tensor in update.values()])
        return {
            name: part.view(update[name].shape) for name, part in zip(update, parts, strict=True)
        }


class RandomRow(Defence):
    """Adds one random row to every row of the head, which is the last two tensors."""

    std: float = 1.0

    def apply(self, update, generator):
        head = list(update)[-2:]
        rows = {n: self.std * torch.randn(update[n].shape[1:], generator=generator) for n in head}
        return update | {name: update[name] + row for name, row in rows.items()}


def public(tensor):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))


def shuffled(tensor):
    return tensor.flatten()[public(tensor).flatten().argsort()].view(tensor.shape)


@cache
def rotation(size):
    return torch.linalg.qr(public(torch.empty(size, size))).Q


def rotated(tensor):
    return (rotation(len(tensor)) @ tensor.reshape(len(tensor), -1)).view(tensor.shape)


def hartley(vector):
    spectrum = torch.fft.fft(vector * public(vector).sign(), norm="ortho")
    return spectrum.real - spectrum.imag


def fixed(change, kind=Each):
    return kind(change=lambda tensor, _: change(tensor))


def in_numpy(change, kind=Each):
    return fixed(lambda t: torch.from_numpy(change(t.numpy()).astype("float32")), kind)


def drawn(tensor, generator):
    return torch.randn(tensor.shape, generator=generator)


INVERTIBLE = {
    "tenth": fixed(lambda t: 0.1 * t),
    "flip": fixed(lambda t: t * public(t).sign()),
    "row": RandomRow(),
    "permutation": fixed(shuffled, Whole),
    "rotation": fixed(rotated),
    "hartley": fixed(hartley, Whole),
    "detached": fixed(torch.no_grad()(lambda t: hartley(t.detach())), Whole),
    "scales": fixed(lambda t: t * (2 * public(t)).exp()),
    "mask": fixed(lambda t: t + public(t)),
    "cube": fixed(lambda t: t**3),
    "tanh": fixed(torch.tanh),
    "in-place": fixed(lambda t: t.detach().mul_(-3)),
    "numpy-reversed": in_numpy(lambda a: np.sinh(a[::-1])),
    "numpy-rotation": in_numpy(lambda a: a @ rotation(a.shape[-1]).numpy()),
    "numpy-scaled-rotation": in_numpy(
        lambda a: rotated(torch.from_numpy(a) * public(torch.from_numpy(a)).exp()).numpy()
    ),
    "scaled-rotation": fixed(lambda t: hartley(t * public(t).exp()), Whole),
    "rotated-tanh": fixed(lambda t: rotated(t.tanh())),
}
