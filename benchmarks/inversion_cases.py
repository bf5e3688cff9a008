"""The victims of the inversion benchmarks: CIFAR-10 images, a model and a client."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness import Channel, ImageInput, LocalTraining, Observation, OptimizerConfig
from harness.core.randomness import borrowed_torch_generator, torch_stream
from harness.modalities.images.datasets.files import read_images
from harness.modalities.images.datasets.folders import class_files
from harness.modalities.images.examples import ImageExamples
from harness.models.architecture import MODELS

INPUTS = ImageInput((3, 32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
TRAINING_IMAGES = 10_000


@dataclass(frozen=True)
class Case:
    title: str
    count: int
    trials: int
    model: str = "convnet"
    trained: bool = False
    train_mode: bool = False
    distinct: bool = False
    training: LocalTraining | None = None
    channel: Channel = field(default_factory=Channel)


FOUR_STEPS = LocalTraining(optimizer=OptimizerConfig(learning_rate=0.01), batch_size=2)
TOP_TENTH = Channel(compressor={"name": "topk", "ratio": 0.1})
CASES = {
    "untrained-1": Case("Untrained, 1 image", 1, 20),
    "untrained-8": Case("Untrained, 8 images", 8, 3),
    "distinct-8": Case("Untrained, 8 images of 8 classes", 8, 3, distinct=True),
    "trained-1": Case("Trained, 1 image", 1, 20, trained=True),
    "trained-8": Case("Trained, 8 images", 8, 3, trained=True),
    "fedavg": Case("Untrained, FedAvg, 8 images in 4 steps", 8, 3, training=FOUR_STEPS),
    "topk": Case("Untrained, top 10%, 8 images", 8, 3, channel=TOP_TENTH),
    "lenet": Case("DLG's sigmoid LeNet, 1 image", 1, 20, model="lenet-dlg"),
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
        self._folder = folder
        self._trained = results / "trained.safetensors"
        self._rows: dict[str, list[tuple[Path, int]]] = {}

    def examples(self, split: str, start: int, count: int, distinct: bool = False) -> ImageExamples:
        """The next `count` from `start`. With `distinct`, only the first of each class."""
        if split not in self._rows:
            classes = class_files(self._folder / split).values()
            rows = [(file, label) for label, files in enumerate(classes) for file in files]
            order = torch.randperm(len(rows), generator=torch_stream(0, split))
            self._rows[split] = [rows[at] for at in order]
        chosen: list[tuple[Path, int]] = []
        for row in self._rows[split][start:]:
            if not (distinct and row[1] in [label for _, label in chosen]):
                chosen.append(row)
            if len(chosen) == count:
                break
        files, labels = zip(*chosen, strict=True)
        return ImageExamples(read_images(list(files), None) / 255, torch.tensor(labels), INPUTS)

    def victim(self, case: Case, trial: int, split: str = "test") -> Victim:
        """Each trial has its own images and, unless the model is the trained one, its weights."""
        first = trial * case.count
        # A batch of distinct labels passes over many images, so the next starts further on.
        start = first * 20 if case.distinct else first
        examples = self.examples(split, start, case.count, case.distinct)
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
