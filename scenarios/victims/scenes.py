"""A model and the victims' examples, from a dataset or from the user's own images."""

import dataclasses
import warnings
from pathlib import Path

import torch
from torch import nn

from harness.core.errors import InputError
from harness.core.randomness import torch_stream
from harness.data.dataset import data_root, digest_of
from harness.federation.trial import check_model
from harness.modalities.examples import Examples
from harness.modalities.images.data import image_knowledge
from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.models.architecture import Blueprint
from harness.tasks.classification import doubts_about_classes
from harness.tasks.task import Task
from meta import Params

from ..runs.sizes import check_examples
from .config import VictimsConfig
from .own_images import read_own_images
from .own_model import build_model, check_labels, logits_of

_USUAL_CLASSES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """A model, each victim's examples, and what the scorer knows of the public."""

    model: nn.Module
    blueprint: Blueprint
    task: Task
    batches: list[Examples]
    public: Params
    class_names: list[str]
    digest: str
    credit: str = ""
    caveats: tuple[str, ...] = ()


def dataset_scene(config: VictimsConfig) -> Scene:
    assert config.dataset is not None
    data = config.dataset.for_model(config.model).load_for(data_root(config.data), config.task)
    if config.mean or config.std:
        data = data.normalised(config.mean, config.std)
    batches, public = data.draw_victims(config.victims, config.examples, config.seed)
    check_examples(config.examples, data.inputs)
    names = list(data.class_names)
    outputs = data.output_size(config.task)
    doubts = [] if "task" in config.model_fields_set else doubts_about_classes(names)
    for caveat in (*data.caveats, *doubts):
        warnings.warn(caveat, stacklevel=1)
    # As in a federation, so that its checkpoint fits.
    task = config.task.fitted(data.test_examples().labels)
    model, blueprint = build_model(
        config.model.for_task(config.task),
        data.inputs,
        config.weights,
        classes=outputs,
        seed=config.seed,
        defences=config.defences,
    )
    if task.has_classes:  # A checkpoint need know only the victims' classes.
        outputs = min(outputs, max(int(batch.labels.max()) for batch in batches) + 1)
    check_model(model, task, batches[0].subset(slice(2)), outputs)
    return Scene(model, blueprint, task, batches, public, names, data.digest(), data.credit)


def images_scene(config: VictimsConfig, path: Path) -> Scene:
    needed, generator = config.victims * config.examples, torch_stream(config.seed, "victims")
    if config.shape:
        check_examples(config.examples, ImageInput(config.shape))
    own = read_own_images(
        path.expanduser(), needed, config.shape, config.class_names, generator, config.white
    )
    labels = own.labels
    if config.labels is not None:
        if labels is not None:
            raise InputError("labels: the class folders already give them.")
        if len(config.labels) != needed:
            raise InputError(f"labels: there are {len(config.labels)} for {needed} images.")
        labels = torch.tensor(config.labels)
    inputs = ImageInput(own.victims.shape[1:], 1, config.mean, config.std)
    check_examples(config.examples, inputs)
    targets = torch.zeros(1, dtype=torch.long) if labels is None else labels
    names = own.class_names
    if config.task.has_classes and len(names) < 2:
        names = [str(number) for number in range(max(int(targets.max()) + 1, 2))]
    outputs = config.task.output_size(targets, names)
    scores_each_class = config.task.has_classes and outputs == len(names)
    if labels is None and not scores_each_class:
        raise InputError("labels: this task needs them, since the images are not in class folders.")
    if scores_each_class and len(own.class_names) < 2:
        outputs = max(outputs, _USUAL_CLASSES)
    model, blueprint = build_model(
        config.model.for_task(config.task),
        inputs,
        config.weights,
        classes=outputs,
        seed=config.seed,
        defences=config.defences,
    )
    logits = torch.cat([logits_of(model, inputs, part / 255) for part in own.victims.split(64)])

    caveats = []
    if labels is None:
        labels = logits.argmax(1)
        caveats.append("The images had no labels, so each took the class that the model predicts.")
    elif not config.class_names and 0 < len(own.class_names) < logits.shape[1]:
        caveats.append(
            f"The {len(own.class_names)} class folders were numbered by name, though the model "
            f"has {logits.shape[1]} classes. Set class_names to give them their own numbers."
        )
    if scores_each_class:
        check_labels(labels, logits.shape[1])
    public, credit = {"mean_image": torch.full(inputs.shape, 0.5)}, ""
    if len(own.others):
        public = image_knowledge(ImageExamples(own.others, torch.zeros(len(own.others)), inputs))
    else:
        credit = "There were no other images to stand for public ones, so the baseline is mid-grey."
    examples, digest = ImageExamples(own.victims, labels, inputs), digest_of(own.victims, labels)
    batches: list[Examples] = [
        examples.subset(rows) for rows in torch.arange(needed).split(config.examples)
    ]
    check_model(model, config.task, examples.subset(slice(2)), logits.shape[1])
    return Scene(
        model,
        blueprint,
        config.task,
        batches,
        public,
        own.class_names,
        digest,
        credit,
        tuple(caveats),
    )
