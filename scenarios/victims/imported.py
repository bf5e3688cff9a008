"""A run folder around one message that was made elsewhere."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt

from harness.core.errors import InputError
from harness.core.registry import Component
from harness.core.storage import write_atomically
from harness.modalities.images.inputs import ImageInput
from harness.models.architecture import MODELS, Architecture
from harness.models.copying import copy_model
from harness.models.state import same_values, tracking_norms
from harness.models.weights import load_weights
from harness.observation import Observation
from harness.tasks.classification import Classification
from harness.tasks.task import TASKS, Task, check_class_numbers
from harness.training.local import LocalTraining

from ..audits.settings import check_has_channel
from ..runs.captures import load_observation, save_capture
from ..runs.folder import RunFolder, check_destination, writing_run
from ..runs.provenance import provenance
from ..runs.sizes import check_examples
from .own_model import Labels, Mean, Shape, Std, build_model, check_labels, logits_of


def import_observation(
    file: Path,
    out: Path,
    *,
    model: Any = None,
    needs_channel: bool = False,
    overwrite: bool = False,
) -> RunFolder:
    check_destination(out, overwrite=overwrite)
    observation = load_observation(file, model)
    if needs_channel:
        check_has_channel(observation.channel)
    content = file.read_bytes()
    settings, facts = {"observation": str(file)}, provenance(torch.device("cpu"))
    with writing_run(out, "inversion", settings, facts, overwrite=overwrite) as run:
        write_atomically(out / "observations" / f"{file.stem}.safetensors", content)
    return run


class CheckpointsConfig(Component):
    """Someone's `training` on `examples` images of `shape` took `weights` to `after`.

    Args:
        mean: With `std`, the model's normalisation. By default there is none.
        mode: The model's mode in that training. By default train, if its running statistics moved.
        labels: Grants the labels.
    """

    model: Annotated[Architecture, MODELS.field()]
    weights: Path
    after: Path
    shape: Shape
    examples: PositiveInt = 1
    mean: Mean | None = None
    std: Std | None = None
    training: LocalTraining = Field(default_factory=LocalTraining)
    mode: Literal["eval", "train"] | None = None
    labels: Labels | None = None
    task: Annotated[Task, TASKS.field()] = Field(default_factory=Classification)


def observe_checkpoints(
    config: CheckpointsConfig, out: str | PathLike[str], *, overwrite: bool = False
) -> RunFolder:
    """Write the Observation of two checkpoints into a new run folder. It has no truth."""
    check_destination(Path(out), overwrite=overwrite)
    inputs = ImageInput(config.shape, config.examples, config.mean, config.std)
    check_examples(config.examples, inputs)
    config = config.model_copy(update={"model": config.model.pinned()})
    model, blueprint = build_model(config.model, inputs, config.weights, classes=10)
    logits = logits_of(model, inputs, torch.zeros(1, *inputs.shape))
    labels = None if config.labels is None else torch.tensor(config.labels)
    if labels is not None and config.task.has_classes:
        check_class_numbers(config.task, labels)
        check_labels(labels, max(logits.shape[1], 2))  # One logit stands for two classes.
    after = copy_model(model)
    load_weights(after, config.after, config.model.base())
    moved = {
        name
        for name, weight in model.named_parameters()
        if not weight.equal(after.get_parameter(name))
    }
    if not moved:
        raise InputError(f"{config.weights} and {config.after} hold the same weights.")
    # A layer that did not move at all was frozen, and a replay must leave it so.
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in moved)
    statistics = any(not t.equal(after.get_buffer(name)) for name, t in model.named_buffers())
    if statistics and config.mode == "eval":
        raise InputError("mode: the running statistics moved, so the training was in train mode.")
    model.train(statistics or config.mode == "train")
    for name, norm in tracking_norms(model).items() if statistics else ():
        # Statistics that stayed where others moved belong to a layer that was frozen in eval mode.
        norm.training = not same_values(norm.running_mean, after.get_submodule(name).running_mean)  # type: ignore[arg-type]
    config.training.check(model)
    observation = Observation.from_weights(
        model,
        after,
        inputs,
        config.training,
        labels=labels,
        loss_fn=config.task.loss_fn,
        statistics=statistics,
    )
    caveat = "The count and the training settings are as stated, and were not checked."
    observation = dataclasses.replace(observation, blueprint=blueprint, caveats=(caveat,))
    settings = config.model_dump(mode="json")
    facts = provenance(torch.device("cpu"), config.model.source_files())
    with writing_run(Path(out), "inversion", settings, facts, overwrite=overwrite) as run:
        save_capture(run, "checkpoints", observation, None)
    return run
