"""Measure the closed form and label recovery on a dataset's test images.

Run it as `python benchmarks/closed_form.py DATASET`, with a name such as cifar10, or a path.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import attacks
from attacks.images.labels import recover_labels
from harness import InputError, LocalTraining, Observation
from harness.channel.channel import Channel
from harness.core.randomness import torch_stream
from harness.data.dataset import DATASETS, data_root
from harness.modalities.images.data import ImageData
from harness.modalities.images.examples import ImageExamples
from harness.models.architecture import Blueprint

MLP = {"name": "mlp", "widths": [400]}
MOMENTUM = {"learning_rate": 0.01, "sgd_momentum": 0.9, "weight_decay": 5e-4}
ADAM = {"optimizer": "adam"}


def defended(name: str, **settings: float) -> dict[str, Any]:
    return {"channel": Channel(defences=[{"name": name, **settings}])}


def compressed(name: str, **settings: float) -> dict[str, Any]:
    return {"channel": Channel(compressor={"name": name, **settings})}


# Title, images, batches, and what differs from one SGD step at rate 0.01 on an untrained model.
CLOSED_FORM: list[tuple[str, int, int, dict[str, Any]]] = [
    ("One step", 1, 10, {}),
    ("One step", 8, 50, {}),
    ("One step", 16, 10, {}),
    ("One step", 20, 4, {}),
    ("All of one class", 8, 10, {"one_class": True}),
    ("Trained", 8, 10, {"trained": True}),
    ("4 steps", 8, 10, {"batch_size": 2}),
    (
        "3 epochs of 2 steps, momentum, decay",
        8,
        10,
        {"batch_size": 4, "epochs": 3, "optimizer": MOMENTUM},
    ),
    ("8-bit quantisation", 8, 5, compressed("quantize", bits=8)),
    ("Top 10%", 8, 5, compressed("topk", ratio=0.1)),
]
LABELS: list[tuple[str, int, int, dict[str, Any]]] = [
    ("One step", 64, 20, {}),
    ("Train-mode BatchNorm", 64, 10, {"train_mode": True}),
    ("4 steps", 64, 10, {"batch_size": 16}),
    (
        "2 epochs of 4 steps, momentum, decay",
        64,
        5,
        {"batch_size": 16, "epochs": 2, "optimizer": MOMENTUM},
    ),
    ("4 steps, train-mode BatchNorm", 8, 10, {"batch_size": 2, "train_mode": True}),
    ("Trained", 1, 20, {"trained": True}),
    ("Trained", 8, 20, {"trained": True}),
    ("Trained", 64, 10, {"trained": True}),
    ("Trained, 4 steps", 8, 10, {"trained": True, "batch_size": 2}),
    ("Adam", 8, 8, {"optimizer": ADAM}),
    ("Clipped to 0.001", 8, 8, defended("clip", norm=1e-3)),
    ("Noise of 0.001", 8, 8, defended("noise", std=1e-3)),
    ("Top 1%", 8, 8, compressed("topk", ratio=0.01)),
    ("Signs", 8, 8, compressed("sign")),
]


class Clients:
    """Each batch has its own test images, and its own initial weights if the model is untrained."""

    def __init__(self, data: ImageData, architecture: Any) -> None:
        self.data = data
        self.blueprint = Blueprint(
            architecture=architecture, inputs=data.inputs, classes=len(data.class_names)
        )
        self.trained = self.blueprint.build()
        rows = torch.randperm(len(data.train), generator=torch_stream(0, "training"))[:10_000]
        LocalTraining(optimizer=ADAM, batch_size=32).run(self.trained, data.train.subset(rows))
        images, labels = data.test.batch(slice(None, None, 10))
        with torch.no_grad():
            right = self.trained.eval()(images).argmax(1) == labels
        print(f"\nThe trained model's test accuracy is {right.float().mean():.0%}.\n")

    def messages(
        self,
        count: int,
        batches: int,
        *,
        trained: bool = False,
        train_mode: bool = False,
        one_class: bool = False,
        channel: Channel | None = None,
        optimizer: dict[str, Any] | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
    ) -> Iterator[tuple[Observation, ImageExamples]]:
        optimizer = optimizer or {"learning_rate": 0.01}
        training = LocalTraining(optimizer=optimizer, batch_size=batch_size, epochs=epochs)
        test = self.data.test
        for seed in range(batches):
            rows = torch.randperm(len(test), generator=torch_stream(seed, "victims"))
            if one_class:
                rows = rows[test.labels[rows] == test.labels[rows[0]]]
            examples = test.subset(rows[:count])
            model: nn.Module = self.trained if trained else self.blueprint.build(seed)
            after = copy.deepcopy(model.train(train_mode))
            training.run(after, examples)
            inputs = examples.description()
            yield (
                Observation.from_weights(
                    model, after, inputs, training, channel=channel, seed=seed
                ),
                examples,
            )


def closed_form_table(clients: Clients) -> None:
    print("| Update | Images | Batches | All above 60 dB | Verified | Median dB | CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    mean_image = clients.data.train.subset(slice(None, None, 50)).mean_image()
    for title, count, batches, case in CLOSED_FORM:
        exact, verified, decibels, seconds = 0, 0, [], []
        for observation, examples in clients.messages(count, batches, **case):
            start = time.process_time()
            try:
                found = attacks.invert(observation, method="closed-form")
            except InputError:
                continue
            seconds.append(time.process_time() - start)
            scores = attacks.score_images(
                found, examples.pixels(), examples.labels, mean_image=mean_image
            )
            exact += scores["least_leaked_psnr"] >= 60
            verified += found.details["verified"]
            decibels.append(scores["psnr"])
        medians = [
            f"{statistics.median(values):.{digits}f}" if values else "refused"
            for values, digits in ((decibels, 1), (seconds, 2))
        ]
        print_row(title, count, batches, exact, verified, *medians)


def labels_table(clients: Clients) -> None:
    print("| Update | Images | Batches | Labels found | Even guess |")
    print("|---|---|---|---|---|")
    for title, count, batches, case in LABELS:
        found, even = [], []
        for observation, examples in clients.messages(count, batches, **case):
            guess = recover_labels(observation, examples.description())
            found.append(overlap(guess, examples.labels))
            even.append(overlap(torch.arange(count) % clients.blueprint.classes, examples.labels))
        print_row(title, count, batches, *(f"{statistics.fmean(v):.1%}" for v in (found, even)))


def overlap(guess: Tensor, labels: Tensor) -> float:
    size = int(max(guess.max(), labels.max())) + 1
    shared = guess.bincount(minlength=size).minimum(labels.bincount(minlength=size))
    return int(shared.sum()) / len(labels)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    loaded = DATASETS.resolve(parser.parse_args().dataset).load(data_root())
    closed_form_table(Clients(loaded, MLP))
    labels_table(Clients(loaded, "convnet"))
