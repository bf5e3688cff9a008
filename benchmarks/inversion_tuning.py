"""Derive the default attack's prior rule on CIFAR-10's training images.

    python benchmarks/inversion_tuning.py --data CIFAR10_FOLDER --results FOLDER

It prints the mean roughness of those images, which sets the prior's weight under noise, and the
PSNR that each `balance` reaches through each case's model and channel.

The default `balance`, the step sizes and the rules for a wide head and for train-mode BatchNorm
rest on a few short runs, so better values may exist.
"""

import argparse
from pathlib import Path
from statistics import mean

import torch
from inversion_cases import CASES, Cifar, matched_psnr
from timing import print_table

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.priors import roughness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--results", type=Path, required=True, help="where the trained model is kept")
    names = [name for name, case in CASES.items() if case.model == "convnet"]
    add("--cases", nargs="+", choices=names, default=names)
    add("--balances", nargs="+", type=float, default=[0.15, 0.3, 0.45, 0.6, 0.75])
    add("--step-size", type=float, help="by default, the attack's own")
    add("--iterations", type=int, default=300)
    add("--trials", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cifar = Cifar(options.data, options.results)
    pixels = cifar.examples("train", 0, 256).pixels()
    print(f"Mean roughness of a pixel: {float(roughness(pixels)) / pixels[:, 0].numel():.3f}")
    rows = []
    for name in options.cases:
        victims = [cifar.victim(CASES[name], trial, "train") for trial in range(options.trials)]
        rows.append([CASES[name].title])
        for balance in options.balances:
            attack = GradientMatching(
                balance=balance, step_size=options.step_size, iterations=options.iterations
            )
            found = [attack.run(victim.observation, Budget(None), 0) for victim in victims]
            pairs = zip(found, victims, strict=True)
            rows[-1].append(f"{mean(mean(matched_psnr(f.inputs, v.images)) for f, v in pairs):.1f}")
    print_table("Mean PSNR by balance", ["Case", *map(str, options.balances)], rows)


if __name__ == "__main__":
    main()
