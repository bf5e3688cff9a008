"""Measure the server that chooses the weights, on CIFAR-10's test images.

Run it as `python benchmarks/malicious_server.py FOLDER`, where the folder has `train/CLASS/` and
`test/CLASS/`. It saves pictures of the CNN's images under `--results`.

The method was tuned on training images. The server has some of those, and knows how many examples a
client holds. Each trial has its own victims and projection, none is left out, and labels are
withheld. Clients train for one epoch, and in a sum they share the images among them.

An input is "exact" if some guess lies within 1% of its length. "Same bytes" is the share of images
that round to the true ones. "Labels" is the share of the exact images whose label is right. "Called
pure" is the share of the guesses that the attacker took for single images that are exact. The
`distorted` table is no measure of a defence, since the server did not choose its weights to
overcome one.
"""

import argparse
import copy
import math
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from inversion_cases import INPUTS, Case, Cifar, observe
from torch import Tensor, nn
from torchvision.utils import save_image

import attacks
from attacks.crafted.bins import Bins
from harness import MODELS, Channel, ImageExamples, InputError, LocalTraining, Observation, craft
from harness.core.randomness import borrowed_torch_generator

ARCHITECTURES = {
    "`mlp`, 1,024 and 200 units": {"name": "mlp", "widths": [1024, 200]},
    "`mlp`, 1,024 units": {"name": "mlp", "widths": [1024]},
    "`fedavg-cnn`": {"name": "fedavg-cnn"},
}
DEEP, SHALLOW, CNN = ARCHITECTURES
PUBLIC, TRAINED_ON, EXACT = 2048, 4096, 0.01


@dataclass(frozen=True)
class Setting:
    """`batch_size` None is one step. With no `optimizer`, the client sends one gradient."""

    title: str
    optimizer: dict[str, Any] | None = None
    batch_size: int | None = None
    clients: int = 1
    trained: bool = False
    channel: Channel = field(default_factory=Channel)

    def training(self, count: int) -> LocalTraining | None:
        size = self.batch_size if self.clients == 1 else math.ceil(count / self.clients / 2)
        return self.optimizer and LocalTraining(optimizer=self.optimizer, batch_size=size)


SGD, SLOW, ADAM = {"learning_rate": 0.1}, {"learning_rate": 0.01}, {"optimizer": "adam"}
GRADIENT, STEPS = Setting("One gradient"), Setting("Steps of 16 at 0.1", SGD, 16)
SUM = Setting("Sum of ten, two steps each at 0.1", SGD, clients=10)
TRAINED = Setting("Steps of 16 at 0.1, trained", SGD, 16, trained=True)
ROWS = {
    DEEP: [GRADIENT, STEPS, SUM, TRAINED],
    SHALLOW: [GRADIENT, Setting("Steps of 16 at 0.01", SLOW, 16), STEPS, SUM],
    CNN: [GRADIENT, STEPS, SUM, TRAINED],
}


def noise(std: float) -> dict[str, Any]:
    return {"name": "noise", "std": std}


def through(title: str, batch_size: int | None = None, **channel: Any) -> Setting:
    return Setting(title, SGD, batch_size, channel=Channel(**channel))


CLIP, BYTES = {"name": "clip", "norm": 1.0}, {"name": "quantize", "bits": 8}
DISTORTED = [
    through("Clipped to 1", defences=[CLIP]),
    through("Noise of 0.01", defences=[noise(0.01)]),
    through("Noise of 0.1", defences=[noise(0.1)]),
    through("Clipped to 1, noise of 0.0001", defences=[CLIP, noise(1e-4)]),
    through("Clipped to 1, noise of 0.001", defences=[CLIP, noise(1e-3)]),
    through("8-bit quantisation", compressor=BYTES),
    through("Top 50%", compressor={"name": "topk", "ratio": 0.5}),
    through("Top 10%", compressor={"name": "topk", "ratio": 0.1}),
    through("Signs", compressor={"name": "sign"}),
    Setting("One step of Adam", ADAM),
    Setting("Four steps of Adam", ADAM, 16),
    through("Four steps, 8-bit quantisation", 16, compressor=BYTES),
    through("Four steps, noise of 0.000001", 16, defences=[noise(1e-6)]),
]


class Server:
    """Trial `k` has its own test images, projection and, unless it is trained, initial weights."""

    def __init__(self, cifar: Cifar) -> None:
        self._cifar, self._train = cifar, cifar.examples("train", 0, PUBLIC + TRAINED_ON)
        self.public = self._train.subset(slice(PUBLIC))
        self._trained = cache(self._train_model)

    def message(
        self, model_name: str, setting: Setting, count: int, trial: int
    ) -> tuple[Observation, ImageExamples]:
        training = setting.training(count)
        model = self._trained(model_name) if setting.trained else fresh(model_name, trial)
        model = copy.deepcopy(model)
        most = math.ceil(count / setting.clients)
        model.load_state_dict(craft(model, self.public, training, trial, count=most))
        examples = self._cifar.examples("test", trial * count, count)
        case = Case(setting.title, count, 1, training=training, channel=setting.channel)
        parts = torch.arange(count).tensor_split(setting.clients)
        seen = [observe(model, examples.subset(part), case).observation for part in parts]
        return Observation.from_sum(seen) if setting.clients > 1 else seen[0], examples

    def score(self, found: attacks.Reconstruction, examples: ImageExamples) -> dict[str, Any]:
        mean = self.public.mean_image()
        return attacks.score_images(found, examples.pixels(), examples.labels, mean_image=mean)

    def _train_model(self, name: str) -> nn.Module:
        model = fresh(name, 0)
        LocalTraining(optimizer=ADAM, batch_size=32).run(
            model, self._train.subset(slice(PUBLIC, None))
        )
        return model


def fresh(name: str, seed: int) -> nn.Module:
    with borrowed_torch_generator(seed):
        return MODELS.resolve(ARCHITECTURES[name]).build(INPUTS, 10)


def misses(truth: Tensor, guesses: Tensor) -> Tensor:
    """The distance of each guess from each true row, as a part of that row's length."""
    truth, guesses = truth.flatten(1).double(), guesses.flatten(1).double()
    return torch.cdist(truth, guesses) / truth.norm(dim=1, keepdim=True)


def share(flags: Tensor) -> float:
    return float(flags.double().mean())


def with_range(shares: list[float]) -> str:
    return f"{fmean(shares):.1%} ({min(shares):.0%} to {max(shares):.0%})"


def pixels_table(server: Server, trials: int) -> None:
    header(
        "Model", "Update", "Images", "Exact", "Same bytes", "Labels", "Called pure", "CPU seconds"
    )
    for name in (DEEP, SHALLOW):
        for setting, count in ((one, count) for one in ROWS[name] for count in (64, 256)):
            exact, same, labels, pure, seconds = [], [], [], [], []
            for trial in range(trials):
                observation, examples = server.message(name, setting, count, trial)
                start = time.process_time()
                found = attacks.invert(observation, method="crafted")
                seconds.append(time.process_time() - start)
                table = misses(examples.batch()[0], INPUTS.normalise(found.inputs))
                least, at = table.min(1)
                exact.append(share(least < EXACT))
                same.append(
                    share((found.inputs[at] - examples.pixels()).abs().amax((1, 2, 3)) < 0.5 / 255)
                )
                labels.append((found.labels[at] == examples.labels)[least < EXACT])
                pure.append(table.amin(0)[: found.details["pure"]] < EXACT)
            right = (f"{share(torch.cat(flags)):.1%}" for flags in (labels, pure))
            row(
                name,
                setting.title,
                count,
                with_range(exact),
                f"{fmean(same):.1%}",
                *right,
                f"{fmean(seconds):.1f}",
            )


def features_table(server: Server, trials: int) -> None:
    header("Update", "Images", "Features exact")
    for setting, count in [*((one, 64) for one in ROWS[CNN]), (SUM, 160)]:
        exact = []
        for trial in range(trials):
            observation, examples = server.message(CNN, setting, count, trial)
            bins = Bins(observation, count)
            with torch.no_grad():
                truth = observation.model[: int(bins.layer)](examples.batch()[0])
            exact.append(share(misses(truth, bins.contents().features).amin(1) < EXACT))
        row(setting.title, count, with_range(exact))


def images_table(server: Server, results: Path) -> None:
    header("Update", "Mean dB", "Median dB", "Above 30 dB", "Mean image, dB", "CPU seconds")
    results.mkdir(parents=True, exist_ok=True)
    for trial, setting in enumerate([GRADIENT, TRAINED]):
        observation, examples = server.message(CNN, setting, 64, trial)
        start = time.process_time()
        found = attacks.invert(observation)
        seconds, scores = time.process_time() - start, server.score(found, examples)
        each = torch.tensor([image["psnr"] for image in scores["images"]])
        decibels = (f"{float(value):.1f}" for value in (each.mean(), each.median()))
        row(
            setting.title,
            *decibels,
            f"{share(each > 30):.0%}",
            f"{scores['baseline_psnr']:.1f}",
            f"{seconds:.0f}",
        )
        matched = found.inputs[[image["match"] for image in scores["images"]]]
        pairs = torch.stack(
            [examples.pixels().view(4, 16, 3, 32, 32), matched.view(4, 16, 3, 32, 32)], 1
        )
        save_image(pairs.flatten(0, 2), results / f"cnn-{trial}.png", nrow=16)


def distorted_table(server: Server, trials: int) -> None:
    header("Update", "Mean dB", "SSIM", "Mean image, dB and SSIM")
    for setting in DISTORTED:
        scores = []
        for trial in range(trials):
            observation, examples = server.message(DEEP, setting, 64, trial)
            try:
                scores.append(server.score(attacks.invert(observation, method="crafted"), examples))
            except InputError:
                continue
        if not scores:
            row(setting.title, "no bin stands out", "", "")
            continue
        psnr, ssim, *baseline = (
            fmean(one[key] for one in scores)
            for key in ("psnr", "ssim", "baseline_psnr", "baseline_ssim")
        )
        read = f" ({len(scores)} of {trials} read)" * (len(scores) < trials)
        row(setting.title + read, f"{psnr:.1f}", f"{ssim:.2f}", "{:.1f}, {:.2f}".format(*baseline))


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    tables = ["pixels", "features", "images", "distorted"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    malicious = Server(Cifar(options.folder, options.results))
    if "pixels" in options.tables:
        pixels_table(malicious, options.trials)
    if "features" in options.tables:
        features_table(malicious, options.trials)
    if "images" in options.tables:
        images_table(malicious, options.results)
    if "distorted" in options.tables:
        distorted_table(malicious, options.trials)
