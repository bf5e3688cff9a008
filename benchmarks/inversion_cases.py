"""The victims of the inversion benchmarks: CIFAR-10 images, a model and a client."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from closed_form import Clients
from safetensors.torch import load_file, save_file
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import scenarios
from attacks.images.scoring import psnr
from harness import (
    Channel,
    FederationConfig,
    ImageInput,
    LocalTraining,
    Observation,
    OptimizerConfig,
)
from harness.core.randomness import borrowed_torch_generator, torch_stream
from harness.data.dataset import DATASETS, data_root
from harness.modalities.images.data import ImageData
from harness.modalities.images.datasets.files import read_images
from harness.modalities.images.datasets.folders import class_files
from harness.modalities.images.examples import ImageExamples
from harness.models.architecture import MODELS

INPUTS = ImageInput((3, 32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
TRAINING_IMAGES = 10_000


@dataclass(frozen=True)
class Case:
    """Each attack gets `seconds` of CPU time for each of `trials` messages of `count` images."""

    title: str
    count: int
    trials: int = 1
    model: str = "convnet"
    trained: bool = False
    train_mode: bool = False
    training: LocalTraining | None = None
    channel: Channel = field(default_factory=Channel)
    seconds: float = 20
    presets: tuple[str, ...] = ("invertinggradients", "modern")
    naive: bool = False


def steps_of(size: int, optimizer: str = "sgd", rate: float = 0.01, **more: Any) -> LocalTraining:
    config = OptimizerConfig(optimizer=optimizer, learning_rate=rate)
    return LocalTraining(optimizer=config, batch_size=size, **more)


SEPARATED = "fedavg-cnn", "quickstart", "mlp-512"
"""The messages of these models are those of `closed_form.py`."""
PER_FEDAVG = steps_of(4, rate=0.1, rule={"name": "per-fedavg", "inner_lr": 0.02})
FEDAVG_CNN = partial(Case, model="fedavg-cnn")
CNN = partial(Case, count=4, model="cnn", training=steps_of(4))
CASES = {
    "fedavg-cnn-64": FEDAVG_CNN("`fedavg-cnn`, 64 images", 64, seconds=40),
    "fedavg-cnn-trained": FEDAVG_CNN("`fedavg-cnn`, trained, 32 images", 32, trained=True),
    "fedavg-cnn-steps": FEDAVG_CNN("`fedavg-cnn`, 4 steps of 8", 32, training=steps_of(8)),
    "quickstart": Case("Flower's quickstart net, 16 images", 16, model="quickstart"),
    "mlp": Case("MLP of 512 units, 64 images", 64, model="mlp-512"),
    "convnet-1": Case("`convnet`, 1 image", 1),
    "convnet-8": Case("`convnet`, 8 images", 8),
    "convnet-16": Case("`convnet`, 16 images", 16, 2),
    "convnet-32": Case("`convnet`, 32 images", 32, 2, seconds=30),
    "trained-8": Case("`convnet`, trained, 8 images", 8, trained=True),
    "steps": Case("`convnet`, 4 steps of 2", 8, training=steps_of(2), seconds=30),
    "epochs": Case("`convnet`, 20 epochs of 2 steps of 2", 4, training=steps_of(2, epochs=20)),
    "topk": Case(
        "`convnet`, top 10%, 8 images",
        8,
        channel=Channel(compressor={"name": "topk", "ratio": 0.1}),
    ),
    "resnet": Case(
        "`resnet20`, train mode, 4 images",
        4,
        model="resnet20",
        train_mode=True,
        training=steps_of(4),
        seconds=50,
        presets=("invertinggradients", "modern", "seethroughgradients"),
    ),
    "vit-1": Case("`vit`, 1 image", 1, model="vit", training=steps_of(4)),
    "vit-4": Case("`vit`, 4 images", 4, model="vit", training=steps_of(4), seconds=40),
    "adam": CNN("`cnn`, Adam, 4 images", training=steps_of(4, "adam", 1e-3), naive=True),
    "sign": CNN("`cnn`, signs, 4 images", channel=Channel(compressor="sign"), naive=True),
    "per-fedavg": CNN("`cnn`, Per-FedAvg, 4 images", trials=4, training=PER_FEDAVG, presets=()),
    "lenet": Case("DLG's sigmoid LeNet, 1 image", 1, model="lenet-dlg", presets=()),
}


@dataclass(frozen=True)
class Victim:
    """An observation without labels, and the truth behind it."""

    observation: Observation
    images: Tensor
    labels: Tensor


class Cifar:
    """CIFAR-10 as `folder/train/CLASS/` and `folder/test/CLASS/`, each in one fixed shuffle."""

    def __init__(self, folder: Path, results: Path) -> None:
        self._folder, self._results = folder.resolve(), results
        self._trained = results / "trained.safetensors"
        self._rows: dict[str, list[tuple[Path, int]]] = {}

    def examples(self, split: str, start: int, count: int) -> ImageExamples:
        if split not in self._rows:
            classes = class_files(self._folder / split).values()
            rows = [(file, label) for label, files in enumerate(classes) for file in files]
            order = torch.randperm(len(rows), generator=torch_stream(0, split))
            self._rows[split] = [rows[at] for at in order]
        files, labels = zip(*self._rows[split][start : start + count], strict=True)
        return ImageExamples(read_images(list(files), None) / 255, torch.tensor(labels), INPUTS)

    def victim(self, case: Case, trial: int, split: str = "test") -> Victim:
        """Each trial has its own images and, unless the model is the trained one, its weights."""
        if case.model in SEPARATED:
            return self._separated(case, trial)
        if case.training is PER_FEDAVG:
            return self._federated(case, trial)
        first = trial * case.count
        examples = self.examples(split, first, case.count)
        model = self.trained_model() if case.trained else _fresh(case.model, first)
        return observe(model.train(case.train_mode), examples, case)

    def trained_model(self) -> nn.Module:
        model = _fresh("convnet", 0)
        if not self._trained.exists():
            optimizer = OptimizerConfig(optimizer="adam", learning_rate=1e-3)
            training = LocalTraining(optimizer=optimizer, batch_size=64, epochs=3)
            training.run(model, self.examples("train", 0, TRAINING_IMAGES))
            self._trained.parent.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), self._trained)
        model.load_state_dict(load_file(self._trained))
        return model.eval()

    @cached_property
    def _data(self) -> ImageData:
        return DATASETS.resolve(str(self._folder)).load(data_root())

    def _separated(self, case: Case, trial: int) -> Victim:
        size = case.training and case.training.batch_size
        *_, (seen, examples, _) = Clients(self._data, case.model, self._results).messages(
            case.count, trial + 1, is_gradient=not size, trained=case.trained, batch_size=size
        )
        return Victim(seen, examples.pixels(), examples.labels)

    def _federated(self, case: Case, trial: int) -> Victim:
        """Each seed's federation gives two messages of its first round and two of its last."""
        seed, message = divmod(trial, 4)
        folder = self._results / f"federation-{seed}"
        if len(list(folder.glob("truth/*"))) < 4:
            config = FederationConfig(
                dataset=str(self._folder),
                model=case.model,
                partition={"name": "dirichlet", "alpha": 0.5},
                clients=50,
                clients_per_round=8,
                max_examples=case.count,
                rounds=120,
                rate_decay=0.99,
                evaluate_every=120,
                training=case.training,
                capture={"rounds": [1, 120], "count": 2},
                seed=seed,
            )
            scenarios.federate(config, folder)
        file = sorted(folder.glob("observations/*"))[message]
        truth = load_file(folder / "truth" / file.name)
        return Victim(Observation.load(file), truth["inputs"], truth["labels"])


def in_order_of(truth: Tensor, images: Tensor) -> Tensor:
    """`images`, paired one to one with `truth` for the highest PSNR."""
    table = torch.stack([psnr(images, image) for image in truth]).numpy()
    return images[linear_sum_assignment(table, maximize=True)[1]]


def matched_psnr(images: Tensor, truth: Tensor) -> list[float]:
    return psnr(in_order_of(truth, images), truth).tolist()


def observe(model: nn.Module, examples: ImageExamples, case: Case) -> Victim:
    inputs = examples.description()
    if case.training is None:
        batch, labels = examples.batch()
        weights = dict(model.named_parameters())
        grads = torch.autograd.grad(cross_entropy(model(batch), labels), list(weights.values()))
        gradient = dict(zip(weights, grads, strict=True))
        seen = Observation.from_gradient(model, gradient, inputs, channel=case.channel)
    else:
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        case.training.run(model, examples)
        after = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model.load_state_dict(before)
        seen = Observation.from_weights(
            model, after, inputs, case.training, channel=case.channel, statistics=case.train_mode
        )
    return Victim(seen, examples.pixels(), examples.labels)


def _fresh(name: str, seed: int) -> nn.Module:
    with borrowed_torch_generator(seed):
        return MODELS.build(name).build(INPUTS, 10)
