"""The settings of a federation."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from ..aggregation.aggregator import AGGREGATORS, Aggregator
from ..algorithms.algorithm import ClientAlgorithm
from ..algorithms.fedavg import FedAvg
from ..channel.channel import Channel
from ..channel.compressor import COMPRESSORS, Compressor
from ..channel.compressors.dense import Dense
from ..core.plugins import defining_files, load_files
from ..core.registry import Component, SettingError
from ..data.dataset import DATASETS, Dataset
from ..data.partitions import IID, PARTITIONS, Partition
from ..modalities.augmentation import AUGMENTATIONS, Augmentation
from ..models.architecture import MODELS, Architecture
from ..privacy.central import CentralPrivacy
from ..tasks.classification import Classification
from ..tasks.task import TASKS, Task
from ..training.local import LocalTraining
from ..training.optimizers import OPTIMIZERS
from ..training.schedules import RATE_SCHEDULES, RateSchedule
from .byzantine import BYZANTINE, Byzantine
from .defaults import with_dataset_defaults
from .strategies import STRATEGIES

MAX_CLIENTS = MAX_ROUNDS = 10_000_000
MAX_THREADS = 1024

ProbeSize = int | Literal["all"]


def _added(default: Any) -> Any:
    """A setting that format 1 lacked is stored only when used, so its runs still compare equal."""
    return Field(default_factory=lambda: default, exclude_if=lambda value: value == default)


class Capture(Component):
    """Which messages are saved as Observations for an audit, and what else their attacker is told.

    A setting that cannot work is refused before any training. None of them changes the trained
    model.

    Args:
        rounds: The rounds to capture, counted from 1.
        clients: The clients to capture, counted from 0.
        count: In place of `clients`, capture this many of each round's first clients.
        grants: What else the attacker is told. "labels" grants the labels. BatchNorm statistics
            that travel are part of the message, so "statistics" only checks that they do.
        sum: Save only the sum of those clients, as secure aggregation shows it. With neither
            `clients` nor `count`, that is the sum of the whole round.
        probes: Sizes such as `[1, 8, "all"]`. For each, those clients also make a side message from
            that many of their examples. It never reaches the aggregator, and no epsilon covers it.
        only_probes: Save no message but the probes.
        server: Under "crafted", those clients also answer weights that the server chose to make
            them leak.
    """

    rounds: tuple[PositiveInt, ...] = ()
    clients: tuple[NonNegativeInt, ...] | None = None
    count: PositiveInt = 1
    grants: tuple[Literal["labels", "statistics"], ...] = ()
    sum: bool = _added(False)
    probes: tuple[ProbeSize, ...] = _added(())
    only_probes: bool = _added(False)
    server: Literal["honest", "crafted"] = _added("honest")

    @field_validator("probes", mode="before")
    @classmethod
    def _sizes_in_order(cls, given: Any) -> list[ProbeSize]:
        sizes = set()
        for size in given if isinstance(given, list | tuple) else [given]:
            text = str(size).lower()
            if text != "all" and not (text.isdecimal() and int(text)):
                raise ValueError(f'a size is a positive whole number or "all", not {size!r}.')
            sizes.add(text)
        numbers: list[ProbeSize] = [*sorted(set(map(int, sizes - {"all"})))]
        return [*numbers, "all"] if "all" in sizes else numbers

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        is_more = self.sum or self.probes or self.server != "honest"
        if not self.rounds and (self.clients or self.grants or self.count != 1 or is_more):
            raise SettingError("rounds", "say in which rounds to capture.")
        if self.clients is not None and self.count != 1:
            raise SettingError("count", "give either clients or count.")
        if self.only_probes and not self.probes:
            raise SettingError("only_probes", "this needs probes, or nothing would be saved.")
        if self.sum and "statistics" in self.grants:
            raise SettingError("grants", "a sum shows no client's statistics.")
        if self.takes_whole_round and "count" in self.model_fields_set:
            raise SettingError("count", "a sum needs at least 2. Leave this out to sum them all.")
        return self

    @model_serializer(mode="wrap")
    def _without_an_unused_count(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if k != "count" or not self.takes_whole_round}

    @property
    def takes_whole_round(self) -> bool:
        return self.sum and self.clients is None and self.count == 1


class Personalisation(Component):
    """Measure each client on examples that it holds out, before and after it adapts.

    Args:
        holdout: The share of its examples that a client never trains on.
        steps: Plain gradient steps from the global weights.
        learning_rate: Their rate. By default Per-FedAvg's inner rate, else 0.05.
        examples: They are taken on one batch of at most this many training examples.
        every: Rounds between measurements. The last round always has one.
        clients: Measure only this many, drawn once.
    """

    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    steps: PositiveInt = 1
    learning_rate: PositiveFloat | None = None
    examples: PositiveInt = 64
    every: PositiveInt | None = None
    clients: PositiveInt | None = None


class FederationConfig(Channel):
    """Everything that decides a federation's result, the clients' `Channel` included.

    The defaults here suit images. A graph brings its own model, partition, rounds and training.

    Args:
        dataset: A name, a path, or a table with a name and settings; so are the next three.
        partition: How clients share the data.
        model: What they train.
        strategy: A client algorithm, or an aggregator for FedAvg's clients.
        clients: How many there are. A natural partition decides this by itself.
        clients_per_round: How many are sampled. By default, all.
        max_examples: A client trains on at most this many of its examples, drawn anew each round.
        rounds: How many to run.
        training: What a client does in a round.
        rate_decay: Multiplies the clients' learning rate after each round.
        keep_optimizer_state: A client's optimizer carries its state from round to round.
        batch_norm: Whether running statistics are sent and averaged, or stay with each client.
        personalisation: How clients adapt for evaluation. Per-FedAvg and Reptile turn it on.
        delta: The delta that any epsilon is stated for.
        capture: Which messages to save.
        evaluate_every: Rounds between evaluations. The last round always has one.
        seed: The source of all randomness.
        data: The data folder. By default `$METAMONKEY_DATA`, else `./data`.
        device: Where models run.
        engine: "embedded" picks "sequential" or "vectorised"; "ray" is Flower's simulation engine.
        ray_address: An existing Ray cluster to run on.
        plugins: Python files that register components of your own.
        threads: torch's, for each client. Weights repeat bit for bit only at equal counts.
        task: The loss and the metrics.
        aggregator: Replaces the one that the client algorithm brings.
        privacy: Central differential privacy. Clients are then sampled each by itself.
        client_dropout: The chance that a sampled client misses its round.
        byzantine: What some clients do against the federation.
        rate_schedule: In place of `rate_decay`: "step" or "cosine".
        augment: Random changes to a client's examples, drawn anew each round.
        downlink: The compressor for what the server sends.
        gpu_fraction: The share of a GPU that a Ray worker takes, so that several can use one.
    """

    dataset: Annotated[Dataset, DATASETS.field()] = Field(default="digits", validate_default=True)
    partition: Annotated[Partition, PARTITIONS.field()] = Field(default_factory=IID)
    model: Annotated[Architecture, MODELS.field()] = Field(default="cnn", validate_default=True)
    strategy: Annotated[ClientAlgorithm | Aggregator, STRATEGIES.field()] = Field(
        default_factory=FedAvg
    )
    clients: Annotated[int, Field(gt=0, le=MAX_CLIENTS)] = 10
    clients_per_round: PositiveInt | None = None
    max_examples: PositiveInt | None = None
    rounds: Annotated[int, Field(gt=0, le=MAX_ROUNDS)] = 10
    training: LocalTraining = Field(default_factory=LocalTraining)
    rate_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    keep_optimizer_state: bool = False
    batch_norm: Literal["average", "local"] = "average"
    personalisation: Personalisation | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    capture: Capture = Field(default_factory=Capture)
    evaluate_every: PositiveInt = 1
    seed: NonNegativeInt = 0
    data: Path | None = None
    device: str = "cpu"
    engine: Annotated[str, AfterValidator(str.lower)] = "embedded"
    ray_address: str | None = None
    threads: Annotated[int, Field(gt=0, le=MAX_THREADS)] | None = None
    plugins: tuple[Path, ...] = ()
    task: Annotated[Task, TASKS.field()] = _added(Classification())
    aggregator: Annotated[Aggregator, AGGREGATORS.field()] | None = _added(None)
    privacy: CentralPrivacy | None = _added(None)
    client_dropout: Annotated[float, Field(ge=0, lt=1)] = _added(0.0)
    byzantine: Annotated[Byzantine, BYZANTINE.field()] | None = _added(None)
    rate_schedule: Annotated[RateSchedule, RATE_SCHEDULES.field()] | None = _added(None)
    augment: tuple[Annotated[Augmentation, AUGMENTATIONS.field()], ...] = _added(())
    downlink: Annotated[Compressor, COMPRESSORS.field()] = _added(Dense())
    gpu_fraction: Annotated[float, Field(ge=0.001, le=1)] = _added(1.0)

    def __init__(self, /, **settings: Any) -> None:
        # First, since the other settings may name what these register.
        super().__init__(**settings | {"plugins": load_files(settings.get("plugins", ()))})

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        return with_dataset_defaults(given) if isinstance(given, Mapping) else given

    @field_validator("augment", mode="before")
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.__dict__["dataset"] = self.partition.prepared(self.dataset)
        if not self.partition.decides_clients and (self.clients_per_round or 0) > self.clients:
            raise SettingError("clients_per_round", f"there are only {self.clients} clients.")
        if max(self.capture.rounds, default=0) > self.rounds:
            raise SettingError("capture.rounds", f"the run has only {self.rounds} rounds.")
        if self.ray_address and self.engine != "ray":
            raise SettingError("ray_address", 'this needs engine = "ray".')
        if self.gpu_fraction < 1 and not (self.engine == "ray" and "cuda" in self.device.lower()):
            raise SettingError("gpu_fraction", 'this needs engine = "ray" and device = "cuda".')
        if self.batch_norm == "local" and "statistics" in self.capture.grants:
            raise SettingError("capture.grants", "local statistics never reach the server.")
        if self.rate_schedule and self.rate_decay != 1:
            raise SettingError("rate_schedule", "give either this or rate_decay.")
        algorithm, _, _ = self.parts()
        for key, reason in algorithm.refused_settings().items():
            if getattr(self, key):
                raise SettingError(key, f"{reason} Leave this unset.")
        if self.personalisation is None and algorithm.personalises:
            self.__dict__["personalisation"] = Personalisation()
        return self

    def parts(self) -> tuple[ClientAlgorithm, Aggregator, LocalTraining]:
        """What `strategy` and `aggregator` come to, and the clients' training under both."""
        if isinstance(self.strategy, ClientAlgorithm):
            algorithm, aggregator = self.strategy, self.aggregator or self.strategy.aggregator()
        elif self.aggregator is None:
            algorithm, aggregator = FedAvg(), self.strategy
        else:
            raise SettingError("aggregator", "the strategy is already an aggregator. Keep one.")
        training = aggregator.client_training(algorithm.client_training(self.training))
        return algorithm, aggregator, training

    def components(self) -> list[Component]:
        """Every one that decides the weights."""
        optimizer = OPTIMIZERS.build(self.training.optimizer.optimizer)
        return [
            *(self.dataset, self.partition, self.model, self.training.rule, self.strategy),
            *(optimizer, self.compressor, *self.defences, self.task),
            *(self.downlink, *self.augment),
            *filter(None, [self.aggregator, self.byzantine, self.rate_schedule]),
        ]

    def source_files(self) -> list[Path]:
        """The user's code that decides the weights."""
        files = {file for component in self.components() for file in defining_files(component)}
        return sorted(files.union(self.model.source_files()))

    @property
    def uses_rounds(self) -> bool:
        """Whether early rounds depend on how many there will be, so that it cannot be extended."""
        has_target = (self.privacy and self.privacy.epsilon) or getattr(
            self.training.rule, "epsilon", None
        )
        return bool(has_target or (self.rate_schedule and self.rate_schedule.uses_rounds))

    @property
    def channel(self) -> Channel:
        return Channel(**{key: getattr(self, key) for key in Channel.model_fields})
