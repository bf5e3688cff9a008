"""N-way K-shot tasks from images whose classes are split three ways."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.core.errors import InputError
from harness.core.randomness import torch_stream
from harness.data.dataset import digest_of
from meta import MetaLearner

from ..tasks import SPLITS, Pair, Split, Tasks, TaskShape

T = TypeVar("T")


def held_out_counts(
    where: str, classes: int, ways: int, validation: int | None, test: int | None
) -> tuple[int, int]:
    """How many classes to set aside. None stands for a fifth of them, and at least `ways`."""
    usual = max(ways, classes // 5)
    validation = usual if validation is None else validation
    test = usual if test is None else test
    if classes < ways + validation + test:
        testing = f" and {test} more for testing" if test else ""
        raise InputError(
            f"ways: {where} has {classes} classes, and {ways}-way tasks need "
            f"{ways + validation + test}: {ways} for training, {validation} others for "
            f"validation{testing}. Lower ways, or add classes."
        )
    return validation, test


def split_classes(
    classes: Mapping[str, T], validation: int, test: int, seed: int
) -> dict[Split, dict[str, T]]:
    """Set aside that many classes at random. The rest are for training."""
    names = sorted(classes)
    order = torch.randperm(len(names), generator=torch_stream(seed, "class split")).tolist()
    parts = order[test + validation :], order[test : test + validation], order[:test]
    return {
        split: {names[index]: classes[names[index]] for index in sorted(part)}
        for split, part in zip(SPLITS, parts, strict=True)
    }


def check_enough(
    classes: Mapping[Split, Mapping[str, Sequence[Any] | Tensor]],
    shape: TaskShape,
    noun: str = "images",
) -> None:
    """Refuse a split with too few classes for a task, or a class with too few examples."""
    for split, members in classes.items():
        if len(members) < (shape.ways or 0):
            raise InputError(
                f"ways: a task needs {shape.ways} classes, and the {split} split has "
                f"{len(members)}. The three splits share none."
            )
        queries = shape.queries_in(split)
        for name, examples in members.items():
            if len(examples) < shape.shots + queries:
                setting = "queries" if split == "train" else "test_queries"
                raise InputError(
                    f"The class {name!r} has {len(examples)} {noun}, and a task needs "
                    f"{shape.shots + queries}: shots is {shape.shots} and {setting} is {queries}."
                )


class ClassTasks(Tasks):
    """Tasks that tell classes apart."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {
            "loss": F.cross_entropy(outputs.transpose(1, 2), targets, reduction="none").mean(1),
            "accuracy": (outputs.argmax(2) == targets).double().mean(1),
        }


class ImageEpisodes(ClassTasks):
    """Draws classes, then different examples of each for the support and the query set.

    Args:
        classes: For each split, each class's images as bytes.
        shape: Of a task.
        turn: In training, give each class of a task one of the square's eight symmetries. A
            turned class stays in its split, and never meets itself in a task.
        shift: In training, move each image by up to this many pixels each way.
        credit: Who made the data.
    """

    def __init__(
        self,
        classes: Mapping[Split, Mapping[str, Tensor]],
        shape: TaskShape,
        *,
        turn: bool = False,
        shift: int = 0,
        credit: str = "",
    ) -> None:
        check_enough(classes, shape)
        assert shape.ways is not None
        self._names = {split: list(classes[split]) for split in SPLITS}
        self._images = {split: torch.cat(list(classes[split].values())) for split in SPLITS}
        self._sizes = {s: torch.tensor([len(x) for x in classes[s].values()]) for s in SPLITS}
        self._shape, self._turn, self._shift, self._credit = shape, turn, shift, credit
        self.input_shape = tuple(self._images["train"].shape[1:])
        self.outputs = shape.ways
        if shift >= min(self.input_shape[1:]):
            raise InputError(f"dataset.shift: {shift} pixels would move images out of the frame.")

    def sample(self, split: Split, count: int, generator: torch.Generator) -> tuple[Pair, Pair]:
        ways, shots, sizes = self.outputs, self._shape.shots, self._sizes[split]
        each = shots + self._shape.queries_in(split)
        # The places of the largest random keys are a draw without replacement, in random order.
        chosen = torch.rand(count, len(sizes), generator=generator).topk(ways).indices
        keys = torch.rand(count, ways, int(sizes.max()), generator=generator)
        keys.masked_fill_(torch.arange(keys.shape[-1]) >= sizes[chosen, None], -1)
        rows = (sizes.cumsum(0) - sizes)[chosen, None] + keys.topk(each).indices
        images = self._images[split][rows]
        if split == "train" and self._turn:
            images = _turned(images, generator)
        if split == "train" and self._shift:
            images = _shifted(images, self._shift, generator)
        labels = torch.arange(ways).view(1, ways, 1).expand(count, ways, each)
        support, query = (
            (images[:, :, part].flatten(1, 2) / 255, labels[:, :, part].flatten(1).contiguous())
            for part in (slice(shots), slice(shots, None))
        )
        return support, query

    def digest(self) -> str:
        return digest_of(*self._images.values(), *self._sizes.values())

    def facts(self, learner: MetaLearner) -> dict[str, Any]:
        return {"credit": self._credit, "classes": self._names}


def _turned(images: Tensor, generator: torch.Generator) -> Tensor:
    """`images` go by task, class and example."""
    across, down, diagonal = torch.rand(3, *images.shape[:2], 1, 1, 1, 1, generator=generator) < 0.5
    images = torch.where(across, images.flip(-1), images)
    images = torch.where(down, images.flip(-2), images)
    return torch.where(diagonal, images.transpose(-1, -2), images)


def _shifted(images: Tensor, reach: int, generator: torch.Generator) -> Tensor:
    flat = images.flatten(0, 2)
    height, width = flat.shape[-2:]
    windows = F.pad(flat, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * reach + 1, (2, len(flat)), generator=generator)
    return windows[torch.arange(len(flat)), :, top, left].reshape(images.shape)
