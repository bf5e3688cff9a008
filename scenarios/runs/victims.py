"""Make single clients' updates from data at hand, with no federation around them."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import nn

from harness.channel.channel import Channel
from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.randomness import (
    borrowed_torch_generator,
    derive_seed,
    numpy_stream,
    torch_stream,
)
from harness.core.registry import SettingError
from harness.core.settings import laid_over
from harness.core.storage import with_prefix
from harness.data.dataset import DATASETS, Dataset, data_root, digest_of
from harness.federation.defaults import find_dataset
from harness.federation.trial import fewest_examples, with_whole_batches
from harness.modalities.examples import Examples
from harness.modalities.graphs.data import GraphData
from harness.modalities.graphs.datasets.source import GraphDataset
from harness.modalities.graphs.partitions import Neighbourhood
from harness.modalities.images.data import ImageData, image_knowledge
from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.models.architecture import MODELS, Architecture, Blueprint
from harness.models.copying import copy_model
from harness.models.state import for_training
from harness.observation import Observation
from harness.tasks.task import IGNORED
from harness.training.local import LocalTraining
from meta import Params

from .captures import save_capture
from .folder import RunFolder, check_destination, writing_run
from .own_images import read_own_images
from .own_model import Labels, Mean, Shape, Std, build_model, logits_of
from .provenance import provenance
from .sizes import check_images, check_updates

_GRAPH_EXAMPLES = 10
_GRAPH_DEFAULTS = {"model": "gat", "examples": _GRAPH_EXAMPLES, "training": {"batch_size": None}}


class VictimsConfig(Channel):
    """`victims` clients, each of which trains the model on `examples` images or nodes.

    Args:
        dataset: Its test images are the victims'. By default `photos`, unless there are `images`.
            On a graph, each victim holds a breadth-first sample, with all its labels.
        images: A folder of class folders, a folder of loose images, or one image.
        weights: A checkpoint of the model. Without one it is untrained.
        shape: What `images` are scaled and cropped to. By default their commonest.
        mean: With `std`, the model's normalisation. By default the dataset's, or none for `images`.
        class_names: The model's classes in order, where the folders are not all of them.
        labels: Of loose images, in the order of their names. By default the model's predictions.

    The other settings are those of a federation.
    """

    dataset: Annotated[Dataset, DATASETS.field()] | None = None
    images: Path | None = None
    model: Annotated[Architecture, MODELS.field()] = Field(default="cnn", validate_default=True)
    weights: Path | None = None
    shape: Shape | None = None
    mean: Mean | None = None
    std: Std | None = None
    class_names: tuple[str, ...] | None = None
    labels: Labels | None = None
    victims: PositiveInt = 1
    examples: PositiveInt = 1
    training: LocalTraining = Field(default_factory=LocalTraining)
    mode: Literal["eval", "train"] = "eval"
    grants: tuple[Literal["labels", "statistics"], ...] = ()
    seed: NonNegativeInt = 0
    data: Path | None = None
    device: str = "cpu"

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("images"):
            return given
        given = {**given, "dataset": laid_over("photos", given.get("dataset") or {})}
        with suppress(InputError):  # The field's own validator raises it again, under its key.
            given["dataset"] = find_dataset(given["dataset"], given.get("data"))
        is_graph = isinstance(given["dataset"], GraphDataset)
        return laid_over(_GRAPH_DEFAULTS, given) if is_graph else given

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.error_feedback:
            raise SettingError("error_feedback", "it has no effect on one message. Federate.")
        for key in ("dataset", "data") if self.images else ("shape", "class_names", "labels"):
            if getattr(self, key) is not None:
                cause = "does not go with images" if self.images else "applies only to images"
                raise SettingError(key, f"this {cause}, the folder of your own.")
        if self.images is None and self.dataset is None:
            raise SettingError("dataset", "give a dataset, or images.")
        if isinstance(self.dataset, GraphDataset) and (self.mean or self.std):
            raise SettingError("mean" if self.mean else "std", "this applies only to images.")
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class _Scene:
    """A model, each victim's examples, and what the scorer knows of the public."""

    model: nn.Module
    blueprint: Blueprint
    batches: list[Examples]
    public: Params
    class_names: list[str]
    digest: str
    credit: str = ""
    caveats: tuple[str, ...] = ()


def observe_victims(
    config: VictimsConfig, out: str | PathLike[str], *, overwrite: bool = False
) -> RunFolder:
    """Write each victim's Observation and truth into a new run folder."""
    check_destination(Path(out), overwrite=overwrite)
    device = usable_device(config.device)
    scene = _from_images(config, config.images) if config.images else _from_dataset(config)
    model = scene.model.to(device)
    model = for_training(model) if config.mode == "train" else model.eval()
    config.training.check(model)
    first = scene.batches[0].to(device)
    training = with_whole_batches(config.training, fewest_examples(model, first), len(first))
    config = config.model_copy(update={"training": training})
    check_updates(config.victims, model, "victims")
    # All are made before the first write, so that a refusal leaves no folder behind.
    batches = [batch.to(device) for batch in scene.batches]
    observations = [_observe(config, model, batch, at) for at, batch in enumerate(batches)]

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
    config: VictimsConfig, model: nn.Module, examples: Examples, victim: int
) -> Observation:
    trained = copy_model(model)
    seed, device = derive_seed(config.seed, "dropout", victim), next(model.parameters()).device
    with borrowed_torch_generator(seed, device):
        secret = torch_stream(config.seed, "training", victim)
        config.training.run(trained, examples, secret=secret, defences=config.defences)
    return Observation.from_weights(
        model,
        trained,
        examples.description(),
        config.training,
        labels=examples.truth()["labels"] if "labels" in config.grants else None,
        statistics="statistics" in config.grants,
        channel=Channel(compressor=config.compressor, defences=config.defences),
        seed=derive_seed(config.seed, "channel", victim),
    )


def _from_dataset(config: VictimsConfig) -> _Scene:
    assert config.dataset is not None
    data = config.dataset.load(data_root(config.data))
    if isinstance(data, GraphData):
        return _from_graph(config, data)
    assert isinstance(data, ImageData)
    needed = config.victims * config.examples
    if needed > len(data.test):
        raise InputError(
            f"victims: they need {needed} test images, and there are {len(data.test)}. "
            "Lower --victims or --examples."
        )
    usual = data.inputs
    check_images(config.examples, usual.shape)
    inputs = ImageInput(usual.shape, 1, config.mean or usual.mean, config.std or usual.std)
    order = torch.randperm(len(data.test), generator=torch_stream(config.seed, "victims"))
    examples = dataclasses.replace(data.test.subset(order[:needed]), inputs=inputs)
    model, blueprint = build_model(
        config.model, inputs, config.weights, classes=len(data.class_names), seed=config.seed
    )
    _check_labels(examples.labels, logits_of(model, inputs, examples.pixels(slice(1))))
    public, names = image_knowledge(data.train), list(data.class_names)
    return _Scene(
        model, blueprint, _cut(config, examples), public, names, data.digest(), data.credit
    )


def _from_graph(config: VictimsConfig, data: GraphData) -> _Scene:
    labelled = dataclasses.replace(data, train=data.labels != IGNORED)
    centres, nodes = int(labelled.train.sum()), len(data.labels)
    if config.victims > centres:
        raise SettingError("victims", f"each needs a labelled node, and there are {centres:,}.")
    if config.examples > max(nodes, _GRAPH_EXAMPLES):
        raise SettingError("examples", f"the graph has only {nodes:,} nodes.")
    rng = numpy_stream(config.seed, "victims")
    samples = Neighbourhood(nodes=config.examples).split(labelled, config.victims, rng)
    batches: list[Examples] = [labelled.shard(torch.from_numpy(nodes)) for nodes in samples]
    names = list(data.class_names)
    model, blueprint = build_model(
        config.model, data.inputs, config.weights, classes=len(names), seed=config.seed
    )
    public = data.public_knowledge()
    return _Scene(model, blueprint, batches, public, names, data.digest(), data.credit)


def _cut(config: VictimsConfig, examples: ImageExamples) -> list[Examples]:
    return [examples.subset(rows) for rows in torch.arange(len(examples)).split(config.examples)]


def _from_images(config: VictimsConfig, path: Path) -> _Scene:
    needed, generator = config.victims * config.examples, torch_stream(config.seed, "victims")
    if config.shape:
        check_images(config.examples, config.shape)
    own = read_own_images(path.expanduser(), needed, config.shape, config.class_names, generator)
    check_images(config.examples, tuple(own.victims.shape[1:]))
    labels = own.labels
    if config.labels is not None:
        if labels is not None:
            raise InputError("labels: the class folders already give them.")
        if len(config.labels) != needed:
            raise InputError(f"labels: there are {len(config.labels)} for {needed} images.")
        labels = torch.tensor(config.labels)
    inputs = ImageInput(own.victims.shape[1:], 1, config.mean, config.std)
    classes = max(len(own.class_names), 0 if labels is None else int(labels.max()) + 1)
    classes = classes if len(own.class_names) > 1 else max(classes, 10)
    model, blueprint = build_model(
        config.model, inputs, config.weights, classes=classes, seed=config.seed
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
    _check_labels(labels, logits)
    public, credit = {"mean_image": torch.full(inputs.shape, 0.5)}, ""
    if len(own.others):
        public = image_knowledge(ImageExamples(own.others, torch.zeros(len(own.others)), inputs))
    else:
        credit = "There were no other images to stand for public ones, so the baseline is mid-grey."
    examples, digest = ImageExamples(own.victims, labels, inputs), digest_of(own.victims, labels)
    return _Scene(
        model,
        blueprint,
        _cut(config, examples),
        public,
        own.class_names,
        digest,
        credit,
        tuple(caveats),
    )


def _check_labels(labels: torch.Tensor, logits: torch.Tensor) -> None:
    for label in labels[(labels < 0) | (labels >= logits.shape[1])].tolist():
        raise InputError(
            f"An image has label {label}, and the model has {logits.shape[1]} classes."
        )
