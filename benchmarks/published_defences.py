"""The default attack on each published defence, beside one undefended control.

python benchmarks/published_defences.py --data CIFAR10_FOLDER

Victims hold CIFAR-10 test images, and the attack's settings were chosen on training images. The
defences have their defaults, but PRECODE's code is shorter, to save time. Each image is paired with
one reconstruction. The baseline is the mean of 1,000 training images. Mixup does nothing to a
single image, and Soteria matters most where the dense layer that it prunes holds most of the
weights.
"""

import argparse
import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from inversion_cases import INPUTS, Cifar, matched_psnr
from timing import describe_machine, print_table

import attacks
from attacks.images.scoring import psnr
from harness import Channel, ImageExamples, LocalTraining, Observation
from harness.core.randomness import borrowed_torch_generator, torch_stream
from harness.models.architecture import Blueprint
from harness.models.copying import copy_model

ROWS: dict[str, list[Any]] = {
    "none": [],
    "soteria": ["soteria"],
    "precode": [{"name": "precode", "size": 32}],
    "mixup": ["mixup"],
    "prune": ["prune"],
}
ONE_STEP = LocalTraining(optimizer={"learning_rate": 0.01}, batch_size=None)
PUBLIC_IMAGES = 1000


def observe(defences: list[Any], model: str, examples: ImageExamples, trial: int) -> Observation:
    """In one trial, all rows have the same images and, but for added layers, the same weights."""
    channel = Channel(defences=defences)
    start = Blueprint(architecture=model, inputs=INPUTS, classes=10, defences=defences).build(trial)
    trained = copy_model(start)
    with borrowed_torch_generator(trial):
        secret = torch_stream(trial, "client")
        ONE_STEP.run(trained, examples, defences=channel.defences, secret=secret)
    return Observation.from_weights(
        start, trained, examples.description(), ONE_STEP, channel=channel
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds train/CLASS/ and test/CLASS/")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--batches", nargs="+", type=int, default=[1, 4])
    add("--trials", type=int, default=4)
    add("--iterations", type=int, default=250)
    add("--model", default="cnn")
    add("--split", choices=["test", "train"], default="test", help="tune on train")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cifar = Cifar(options.data, Path())
    public = cifar.examples("train", PUBLIC_IMAGES, PUBLIC_IMAGES).pixels().mean(0)
    method = {"name": "matching", "iterations": options.iterations}

    print(describe_machine())
    for count in options.batches:
        victims = [cifar.examples(options.split, t * count, count) for t in range(options.trials)]
        baseline = psnr(torch.cat([own.pixels() for own in victims]), public)
        rows = [["Baseline", f"{baseline.mean():.1f} dB", f"{baseline.min():.1f} dB", ""]]
        for row in options.rows:
            scores, seconds = [], 0.0
            for trial, examples in enumerate(victims):
                seen = observe(ROWS[row], options.model, examples, trial)
                start = time.process_time()
                found = attacks.invert(seen, method=method, seed=trial)
                seconds += (time.process_time() - start) / len(victims)
                scores += matched_psnr(found.inputs, examples.pixels())
            rows.append([row, f"{mean(scores):.1f} dB", f"{min(scores):.1f} dB", f"{seconds:.0f}"])
        print_table(f"Batches of {count}", ["Defence", "Mean PSNR", "Worst", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
