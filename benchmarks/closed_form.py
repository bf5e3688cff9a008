"""Measure the closed form and label recovery on a dataset's test images.

Run it as `python benchmarks/closed_form.py DATASET`, with a name such as cifar10, or a path.

The attacks were tuned on training images. Batch `k` draws its images, and its weights if the model
is untrained, from seed `k`, and none is left out. Unless a row says otherwise, the client takes one
SGD step in eval mode, and labels are withheld. The attack is the default, with no time limit.
`--folder` keeps the trained models, and gets a picture of each row's first batch.

"Exact" is the share of images for which a recovered row is within 1% of what the first dense layer
took. "Certified" is the share that the attacker was sure of, and "Wrongly" counts the certified
rows that were not exact. Labels are scored by the overlap of the true and the guessed counts,
beside an "even guess" that names each class in turn. A well-trained model hides label counts
better, since an example that it predicts rightly adds almost nothing to the gradient.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import attacks
from attacks.attack import Budget
from attacks.images.labels import recover_labels
from attacks.layers.closed_form import ClosedForm
from harness import LocalTraining, Observation
from harness.channel.channel import Channel
from harness.core.randomness import borrowed_torch_generator, torch_stream
from harness.data.dataset import DATASETS, data_root
from harness.modalities.images.data import ImageData
from harness.modalities.images.examples import ImageExamples
from harness.models.architecture import Blueprint

MOMENTUM = {"learning_rate": 0.01, "sgd_momentum": 0.9, "weight_decay": 5e-4}
ADAM = {"optimizer": "adam"}
CPU = torch.device("cpu")
EXACT = 0.01


def quickstart() -> nn.Module:
    """The network of Flower's PyTorch quickstart."""
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


ONE_PASS = LocalTraining(optimizer=ADAM, batch_size=32)
FOUR_PASSES = LocalTraining(
    optimizer={"learning_rate": 0.01, "sgd_momentum": 0.9}, batch_size=32, epochs=4
)
MODELS: dict[str, tuple[Any, LocalTraining]] = {
    "fedavg-cnn": ("fedavg-cnn", FOUR_PASSES),
    "quickstart": (quickstart, FOUR_PASSES),
    "mlp-512": ({"name": "mlp", "widths": [512]}, ONE_PASS),
    "convnet": ("convnet", ONE_PASS),
}


def defended(name: str, **settings: float) -> dict[str, Any]:
    return {"channel": Channel(defences=[{"name": name, **settings}])}


def compressed(name: str, **settings: float) -> dict[str, Any]:
    return {"channel": Channel(compressor={"name": name, **settings})}


GRADIENT = {"is_gradient": True}
# Model, title, images, batches, and what differs from one SGD step at rate 0.01, untrained.
CLOSED_FORM: list[tuple[str, str, int, int, dict[str, Any]]] = [
    ("fedavg-cnn", "One gradient", 64, 2, GRADIENT),
    ("fedavg-cnn", "Trained, one gradient", 32, 2, GRADIENT | {"trained": True}),
    ("fedavg-cnn", "4 steps", 32, 2, {"batch_size": 8}),
    ("quickstart", "One gradient", 16, 4, GRADIENT),
    ("mlp-512", "One gradient", 64, 4, GRADIENT),
    ("mlp-512", "Trained", 32, 4, {"trained": True}),
    ("mlp-512", "All of one class", 32, 4, {"one_class": True}),
    (
        "mlp-512",
        "3 epochs of 2 steps, momentum, decay",
        16,
        4,
        {"batch_size": 8, "epochs": 3, "optimizer": MOMENTUM},
    ),
    ("mlp-512", "8-bit quantisation", 8, 4, compressed("quantize", bits=8)),
    ("fedavg-cnn", "One gradient, noise of 0.0001", 12, 2, GRADIENT | defended("noise", std=1e-4)),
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


class Message(NamedTuple):
    observation: Observation
    examples: ImageExamples
    features: Tensor
    """What the client's first dense layer took."""


@dataclass(frozen=True)
class Clients:
    """Each batch has its own test images, and its own initial weights if the model is untrained."""

    data: ImageData
    name: str
    folder: Path | None

    def build(self, seed: int) -> nn.Module:
        architecture, classes = MODELS[self.name][0], len(self.data.class_names)
        if callable(architecture):
            with borrowed_torch_generator(seed, CPU):
                return architecture()
        inputs = self.data.inputs
        return Blueprint(architecture=architecture, inputs=inputs, classes=classes).build(seed)

    @cached_property
    def trained(self) -> nn.Module:
        model, data = self.build(0), self.data
        file = self.folder and self.folder / f"{self.name}.pt"
        if file and file.exists():
            model.load_state_dict(torch.load(file))
        else:
            rows = torch.randperm(len(data.train), generator=torch_stream(0, "training"))[:10_000]
            MODELS[self.name][1].run(model, data.train.subset(rows))
            if file:
                torch.save(model.state_dict(), file)
        images, labels = data.test.batch(slice(None, None, 10))
        with torch.no_grad():
            right = model.eval()(images).argmax(1) == labels
        print(f"The trained {self.name} has {right.float().mean():.0%} accuracy.", file=sys.stderr)
        return model

    def messages(
        self,
        count: int,
        batches: int,
        *,
        is_gradient: bool = False,
        trained: bool = False,
        train_mode: bool = False,
        one_class: bool = False,
        channel: Channel | None = None,
        optimizer: dict[str, Any] | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
    ) -> Iterator[Message]:
        optimizer = optimizer or {"learning_rate": 0.01}
        training = LocalTraining(optimizer=optimizer, batch_size=batch_size, epochs=epochs)
        test = self.data.test
        for seed in range(batches):
            rows = torch.randperm(len(test), generator=torch_stream(seed, "victims"))
            if one_class:
                rows = rows[test.labels[rows] == test.labels[rows[0]]]
            examples = test.subset(rows[:count])
            model = self.trained if trained else self.build(seed)
            after, inputs = copy.deepcopy(model.train(train_mode)), examples.description()
            taken = _taken_by(next(m for m in after.modules() if isinstance(m, nn.Linear)))
            sent: dict[str, Any] = {"channel": channel, "seed": seed}
            if is_gradient:
                cross_entropy(after(examples.batch()[0]), examples.labels).backward()
                gradient = {name: weight.grad for name, weight in after.named_parameters()}
                observation = Observation.from_gradient(model, gradient, inputs, **sent)
            else:
                training.run(after, examples)
                observation = Observation.from_weights(model, after, inputs, training, **sent)
            yield Message(observation, examples, torch.cat(taken)[:count])


def _taken_by(layer: nn.Module) -> list[Tensor]:
    taken: list[Tensor] = []
    layer.register_forward_pre_hook(lambda _, args: taken.append(args[0].detach().double()))
    return taken


def trial(message: Message, mean_image: Tensor, picture: Path | None) -> dict[str, float]:
    observation, examples, features = message
    clock = Budget(None, clock=time.process_time)
    with borrowed_torch_generator(0, CPU):
        reading = ClosedForm().read(observation, clock)
    separating, certified = clock.elapsed(), reading.certificate.certified
    misses = torch.cdist(reading.split.features[:, :-1], features) / features.norm(dim=1)
    found = attacks.invert(observation)
    seconds = clock.elapsed() - separating
    scores = attacks.score_images(found, examples.pixels(), examples.labels, mean_image=mean_image)
    if picture:
        rebuilt = found.inputs[[image["match"] for image in scores["images"]]]
        rows = [torch.cat([*images[:16]], 2) for images in (examples.pixels(), rebuilt)]
        Image.fromarray((255 * torch.cat(rows, 1)).byte().permute(1, 2, 0).numpy()).save(picture)
    return {
        "exact": float((misses.amin(0) < EXACT).double().mean()),
        "certified": int(certified.sum()) / len(features),
        "wrong": int((certified & (misses.amin(1) >= EXACT)).sum()),
        "labels": overlap(found.labels, examples.labels),
        "separating": separating,
        "psnr": scores["psnr"],
        "seconds": seconds,
    }


def closed_form_table(data: ImageData, folder: Path | None) -> None:
    print_row(
        *("Model", "Update", "Images", "Batches", "Exact", "Certified", "Wrongly", "Labels"),
        *("Seconds to separate", "dB", "Worst batch", "Seconds in all"),
    )
    print("|---" * 12 + "|")
    mean_image = data.train.subset(slice(None, None, 50)).mean_image()
    for row, (name, title, count, batches, case) in enumerate(CLOSED_FORM, 1):
        messages = list(Clients(data, name, folder).messages(count, batches, **case))
        trials = [
            trial(message, mean_image, folder / f"row-{row}.png" if folder and not at else None)
            for at, message in enumerate(messages)
        ]
        mean = {key: statistics.fmean(one[key] for one in trials) for key in trials[0]}
        print_row(
            *(f"`{name}`", title, count, batches, f"{mean['exact']:.0%}"),
            *(f"{mean['certified']:.0%}", sum(one["wrong"] for one in trials)),
            *(f"{mean['labels']:.0%}", f"{mean['separating']:.1f}", f"{mean['psnr']:.1f}"),
            *(f"{min(one['psnr'] for one in trials):.1f}", f"{mean['seconds']:.1f}"),
        )


def labels_table(clients: Clients) -> None:
    print("| Update | Images | Batches | Labels found | Even guess |")
    print("|---|---|---|---|---|")
    for title, count, batches, case in LABELS:
        found, even = [], []
        for observation, examples, _ in clients.messages(count, batches, **case):
            guess = recover_labels(observation, examples.description())
            found.append(overlap(guess, examples.labels))
            even.append(
                overlap(torch.arange(count) % len(clients.data.class_names), examples.labels)
            )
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
    parser.add_argument("--table", choices=["closed-form", "labels"], help="By default both.")
    parser.add_argument("--folder", type=Path, help="Keeps trained models, and gets pictures.")
    arguments = parser.parse_args()
    loaded = DATASETS.resolve(arguments.dataset).load(data_root())
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.table != "labels":
        closed_form_table(loaded, arguments.folder)
    if arguments.table != "closed-form":
        labels_table(Clients(loaded, "convnet", arguments.folder))
