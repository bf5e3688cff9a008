"""Let each victim train, and store what its server sees."""

import dataclasses
import warnings
from os import PathLike
from pathlib import Path

from torch import nn

from harness.channel.channel import Channel
from harness.core.devices import usable_device
from harness.core.kernels import repeatable_kernels
from harness.core.randomness import (
    borrowed_torch_generator,
    derive_seed,
    torch_stream,
)
from harness.core.storage import with_prefix
from harness.federation.trial import fewest_examples, with_whole_batches
from harness.modalities.examples import Examples
from harness.models.copying import copy_model
from harness.models.defended import eval_but_for_defences
from harness.models.state import for_training
from harness.observation import Observation
from harness.tasks.task import Task
from harness.training.defended import idle_defences

from ..runs.captures import save_capture
from ..runs.folder import RunFolder, check_destination, writing_run
from ..runs.provenance import provenance
from ..runs.sizes import check_updates
from .config import VictimsConfig
from .scenes import dataset_scene, images_scene


@repeatable_kernels()
def observe_victims(
    config: VictimsConfig, out: str | PathLike[str], *, overwrite: bool = False
) -> RunFolder:
    """Write each victim's Observation and truth into a new run folder."""
    check_destination(Path(out), overwrite=overwrite)
    device = usable_device(config.device)
    config = config.model_copy(update={"model": config.model.pinned()})
    scene = images_scene(config, config.images) if config.images else dataset_scene(config)
    model = scene.model.to(device)
    model = for_training(model) if config.mode == "train" else eval_but_for_defences(model)
    config.training.check(model)
    first = scene.batches[0].to(device)
    training = with_whole_batches(config.training, fewest_examples(model, first), len(first))
    config = config.model_copy(update={"training": training, "task": scene.task})
    for caveat in idle_defences(config.defences, training.largest_batch(len(first))):
        warnings.warn(caveat, stacklevel=1)
    check_updates(config.victims, model, "victims")
    # All are made before the first write, so that a refusal leaves no folder behind.
    batches = [batch.to(device) for batch in scene.batches]
    observations = [
        _observe(config, scene.task, model, batch, at) for at, batch in enumerate(batches)
    ]

    facts = provenance(device, config.model.source_files(), data_sha256=scene.digest)
    settings = config.model_dump(mode="json")
    with writing_run(Path(out), "inversion", settings, facts, overwrite=overwrite) as run:
        for victim, (batch, observation) in enumerate(zip(batches, observations, strict=True)):
            save_capture(
                run,
                f"victim-{victim:04}",
                dataclasses.replace(observation, blueprint=scene.blueprint, caveats=scene.caveats),
                batch.truth() | with_prefix("public", scene.public),
                class_names=scene.class_names,
                credit=scene.credit,
            )
    return run


def _observe(
    config: VictimsConfig, task: Task, model: nn.Module, examples: Examples, victim: int
) -> Observation:
    trained = copy_model(model)
    seed, device = derive_seed(config.seed, "dropout", victim), next(model.parameters()).device
    with borrowed_torch_generator(seed, device):
        generator = torch_stream(config.seed, "training", victim)
        config.training.run(
            trained, examples, loss_fn=task.loss_fn, secret=generator, defences=config.defences
        )
    return Observation.from_weights(
        model,
        trained,
        examples.description(),
        config.training,
        labels=examples.truth()["labels"] if "labels" in config.grants else None,
        statistics="statistics" in config.grants,
        loss_fn=task.loss_fn,
        channel=Channel(compressor=config.compressor, defences=config.defences),
        seed=derive_seed(config.seed, "channel", victim),
    )
