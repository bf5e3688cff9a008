"""Public maps of the update, each attacked from its `apply` alone, beside the undefended message.

python benchmarks/adaptive_attacks.py --data CIFAR10_FOLDER

Each client takes one SGD step on an untrained `cnn`, and all rows have the same CIFAR-10 test
images. Labels are withheld. The defences here have only an `apply`, with no stand-in and no
declaration. A bold row is the control for the rows below it. The seconds are those of trying out
the channel for one message.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from inversion_cases import Case, Cifar, Victim, matched_psnr
from timing import describe_machine, print_table
from torch import Tensor

import attacks
from attacks.stand_in import unmodelled
from harness import Channel, Defence, LocalTraining, OptimizerConfig
from meta import Params

ONE_STEP = LocalTraining(optimizer=OptimizerConfig(learning_rate=0.01), batch_size=None)
VICTIMS = {1: 3, 4: 1}
"""How many clients of each size."""
METHOD = {"name": "matching", "iterations": 200}


class Each(Defence):
    change: Callable[[Tensor], Tensor]

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return {name: self.change(tensor) for name, tensor in update.items()}


class RandomRow(Defence):
    def apply(self, update: Params, generator: torch.Generator) -> Params:
        rows = {n: torch.randn(update[n].shape[1:], generator=generator) for n in list(update)[-2:]}
        return update | {name: update[name] + row for name, row in rows.items()}


class RandomScale(Defence):
    each: bool

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        scales = torch.randn(len(update), generator=generator).exp()
        return {n: t * scales[at if self.each else 0] for at, (n, t) in enumerate(update.items())}


class UndeclaredNoise(Defence):
    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return {n: t + 1e-5 * torch.randn(t.shape, generator=generator) for n, t in update.items()}


@cache
def public(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@cache
def rotation(size: int) -> Tensor:
    return torch.linalg.qr(public(size, size)).Q


@cache
def order(size: int) -> Tensor:
    return public(size).argsort()


def hartley(tensor: Tensor) -> Tensor:
    spectrum = torch.fft.fft((tensor * public(*tensor.shape).sign()).flatten(), norm="ortho")
    return (spectrum.real - spectrum.imag).view(tensor.shape)


def rotate_in_numpy(tensor: Tensor) -> Tensor:
    return torch.from_numpy(np.tensordot(rotation(len(tensor)).numpy(), tensor.numpy(), 1))


TENTH = Each(change=lambda t: 0.1 * t)
FLIP = Each(change=lambda t: t * public(*t.shape).sign())
PERMUTATION = Each(change=lambda t: t.flatten()[order(t.numel())].view(t.shape))
CUBE, ROTATION = Each(change=lambda t: t**3), Each(change=hartley)
TOP_K = {"name": "topk", "ratio": 0.1}
CHANNELS = {
    "**None**": Channel(),
    "Times 0.1": Channel(defences=[TENTH]),
    "Fixed sign flip": Channel(defences=[FLIP]),
    "Random row on the head": Channel(defences=[RandomRow()]),
    "Fixed permutation": Channel(defences=[PERMUTATION]),
    "Rotation of each whole tensor": Channel(defences=[ROTATION]),
    "Rotation of the rows, in NumPy": Channel(defences=[Each(change=rotate_in_numpy)]),
    "A scale for each entry": Channel(defences=[Each(change=lambda t: t * public(*t.shape).exp())]),
    "Additive mask": Channel(defences=[Each(change=lambda t: t + 0.01 * public(*t.shape))]),
    "Cube": Channel(defences=[CUBE]),
    "tanh of 300 times": Channel(defences=[Each(change=lambda t: (300 * t).tanh())]),
    "Times 0.1, flip, permutation, rotation": Channel(
        defences=[TENTH, FLIP, PERMUTATION, ROTATION]
    ),
    "A secret scale": Channel(defences=[RandomScale(each=False)]),
    "A secret scale for each tensor": Channel(defences=[RandomScale(each=True)]),
    "**Top 10%**": Channel(compressor=TOP_K),
    "Flip and cube, then top 10%": Channel(defences=[FLIP, CUBE], compressor=TOP_K),
    "Rotation, then top 10%": Channel(defences=[ROTATION], compressor=TOP_K),
    "**Quantised to 8 bits**": Channel(compressor="quantize"),
    "Permutation, then 8 bits": Channel(defences=[PERMUTATION], compressor="quantize"),
    "**Declared noise of 1e-5**": Channel(defences=[{"name": "noise", "std": 1e-5}]),
    "Undeclared noise of 1e-5": Channel(defences=[UndeclaredNoise()]),
}


def trial(victim: Victim) -> tuple[float, int, float]:
    """The mean PSNR, the labels found, and the CPU seconds that trying out the channel took."""
    start = time.process_time()
    if sentences := unmodelled(victim.observation):
        print(*sentences)
    seconds = time.process_time() - start
    found = attacks.invert(victim.observation, method=METHOD)
    right = Counter(found.labels.tolist()) & Counter(victim.labels.tolist())
    return mean(matched_psnr(found.inputs, victim.images)), right.total(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="", help="A regular expression for the rows' titles.")
    options = parser.parse_args()
    cifar, rows = Cifar(options.data, Path()), []
    for title, channel in CHANNELS.items():
        if re.search(options.only, title):
            case = Case(title, 1, 1, model="cnn", training=ONE_STEP, channel=channel)
            trials = {
                count: [trial(cifar.victim(replace(case, count=count), n)) for n in range(clients)]
                for count, clients in VICTIMS.items()
            }
            _, labels, seconds = zip(*(one for own in trials.values() for one in own), strict=True)
            decibels = [f"{mean(one[0] for one in own):.1f}" for own in trials.values()]
            rows.append([title, *decibels, str(sum(labels)), f"{mean(seconds):.2f}"])
    print(describe_machine())
    header = ["Channel", "1 image, dB", "4 images, dB", "Labels of 7", "CPU seconds"]
    print_table("Public maps", header, rows)


if __name__ == "__main__":
    main()
