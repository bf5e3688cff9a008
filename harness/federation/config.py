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
    """The setting `personalisation`: how well the model serves each client once it has adapted.

    Each client holds out part of its examples. It scores the global model on them, adapts that
    model on its training examples, and scores again. A round's line has the means over clients as
    `unadapted_accuracy` and `personal_accuracy`, and likewise for the loss and other metrics. Give
    FedAvg the same settings as a personalised algorithm to compare the two fairly.

    Args:
        holdout: The share of its examples that a client never trains on.
        steps: How many plain gradient steps a client takes to adapt.
        learning_rate: The rate of those steps. By default it is Per-FedAvg's `inner_lr`, or else
            0.05.
        examples: The steps use one batch of at most this many training examples.
        every: The number of rounds between measurements. By default only the last round has one.
        clients: Measure only this many clients, drawn once. By default, all are measured.
    """

    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    steps: PositiveInt = 1
    learning_rate: PositiveFloat | None = None
    examples: PositiveInt = 64
    every: PositiveInt | None = None
    clients: PositiveInt | None = None


class FederationConfig(Channel):
    """All the settings of a simulated federation. Run one with `scenarios.federate`.

    A component, such as the model, is given as a name, as a dict with a `name` and its settings, or
    as an instance. A dict with no name holds settings of the default component, as in
    `model={"width": 8}`. Names work in any letter case, with or without `-` and `_`. A setting that
    is unknown, or that would have no effect, raises an `InputError` that names it.

    On the command line, settings come from a TOML file, then from flags, then from
    `--set KEY=VALUE`, and each overrides those before it. Tables merge, but naming another
    component drops the earlier one's settings. Paths in a file are relative to that file, and
    `"none"` stands for None.

    The defaults suit images. A table, a graph or a text dataset brings its own model, rounds and
    training, and your settings are laid over those. An optimizer or a strategy that you name starts
    from its own defaults, and a `LocalTraining` object is taken whole.

    **Which tensors travel.** Before round 1, each tensor of the model gets one of three roles.

    - A parameter that requires a gradient is *trained*. Its update goes through the defences and
      the compressor. Complex weights are refused.
    - A buffer that training writes to, such as BatchNorm's running mean, is a *statistic*. See
      `batch_norm`. A short trial on test examples shows which buffers those are, and a client that
      later changes another one fails with its name.
    - Frozen parameters and all other buffers are *constant*. They are never sent, averaged or
      checked for NaN, and do not affect an epsilon.

    Clients train in train mode, with two exceptions: submodules that you put in eval mode and whose
    weights are all frozen, and single layers that you put in eval mode inside a model in train
    mode. So a frozen BatchNorm in eval mode keeps its statistics.

    **What an epsilon covers.** The rule `dp-sgd` gives a local epsilon for each example, and the
    defences `clip` then `noise` give one for each client. Either adds up over the rounds, and is
    that of the most exposed client. Where both hold, the one for each example is reported.
    `privacy` gives a separate, central epsilon. Each is the upper bound of Opacus's PRV accountant,
    or of its Rényi accountant where that is lower or the PRV's grid would be too large (past an
    epsilon of 200 or a million steps). For a target epsilon, the run finds noise that spends
    between 99% and 100% of it.

    A local epsilon covers the updates and what follows from them: `model.safetensors`, the server's
    checkpoint, the test scores, and the Observations of real messages with no grants. It does not
    hide a client's number of examples, which each message states. No epsilon covers these parts of
    a run's folder:

    - `config.json` holds the seed, from which its reader can remove the noise. That suits a
      simulation and not a deployment. An Observation holds no seed, but a small one can be guessed
      from the weights of round 1.
    - `provenance.json` holds a hash of the data.
    - `partition.safetensors` says who holds which rows, which may follow from their labels.
    - `checkpoint/clients/` holds the clients' own state.
    - `truth/`, `questions/`, `attacks/` and `report.html` hold private examples, and scores and
      pictures of them.
    - `observations/` holds any granted labels or statistics, and side messages.
    - `rounds.jsonl` holds failures and their reasons, and the training loss and scores on clients'
      own data. On a graph, its counts of edges and its test scores also depend on clients' nodes.

    Args:
        dataset: A name in `DATASETS`, a path, or an object such as a torch dataset or a DataFrame.
            A path is looked for in the current folder and then in the data folder, and one found in
            the current folder is stored as an absolute path. Write `./mnist` for a folder that
            shares a built-in name. The data is held in memory.
        partition: How the training examples are shared among clients: a name in `PARTITIONS`, or a
            list of row numbers for each client.
        model: What clients train: a name in `MODELS`, a torchvision name, `hf:NAME`,
            `file.py:factory`, a factory or an `nn.Module`.
        task: The loss and the metrics, from `TASKS`.
        strategy: A client algorithm from `ALGORITHMS`, which brings its own way to aggregate. It
            may also be an aggregator from `AGGREGATORS` or a strategy object of Flower's Message
            API, and clients then run FedAvg. The run works on a copy of such an object, shows it
            only the sampled clients, and seeds the global generators during each call to it.
            Clients report `num-examples` but no loss, so QFedAvg cannot run. Flower's server-side
            DP wrappers work, with no epsilon reported, and its client-side ones are refused.
        aggregator: Replaces the aggregator that the client algorithm brings.
        clients: How many clients there are, up to ten million. Leave it out with a natural
            partition, which decides it from the data.
        clients_per_round: How many clients are sampled in each round. By default, all take part.
        client_dropout: The chance that a sampled client misses its round. A round that all miss is
            skipped.
        byzantine: Makes some clients hostile: `label-flip`, `sign-flip` or `scale`.
        rounds: How many rounds to run, up to ten million.
        max_examples: A client trains on at most this many of its examples, drawn anew each round.
        training: A client's optimizer, batch size, epochs and gradient rule. See `LocalTraining`.
        rate_decay: Multiplies the clients' learning rate after each round.
        rate_schedule: `step` or `cosine`, in place of `rate_decay`.
        augment: A list of `flip` and `crop`. They are drawn for each image once a round, so all
            epochs of a round see the same images.
        keep_optimizer_state: Whether a client's optimizer keeps its state, such as Adam's moments,
            from round to round.
        batch_norm: What happens to running statistics. Under "average", they travel uncompressed
            beside the update, count in `bytes_up`, and are averaged by examples. They bypass the
            strategy, since a server optimizer could drive a variance below zero, so a robust
            aggregator does not protect them. Under "local", each client keeps its own. To score and
            save the global model, the server then estimates them on the test inputs, without
            labels. A graph's test nodes lie among clients' nodes, so under an epsilon its saved
            model keeps the initial statistics instead.
        personalisation: How each client's own model is measured. See `Personalisation`. The
            personalised algorithms turn it on by themselves.
        compressor: How updates are encoded, from `COMPRESSORS`.
        error_feedback: Whether a client keeps what compression lost and adds it to its next update.
            The run's folder then grows by a model's size for each client.
        downlink: The compressor for the weights and extras that the server sends. Clients train
            from the decompressed weights, so it should be mild, such as 8 bits. Running statistics
            travel as they are.
        defences: What each client does to leak less, from `DEFENCES`, in order.
        privacy: Central differential privacy. See `CentralPrivacy`.
        delta: The delta that every epsilon is stated for.
        capture: Which messages to save for an audit. See `Capture`.
        evaluate_every: The number of rounds between tests of the global model. The last round
            always has one.
        seed: The source of all randomness. Equal `seed` and `threads` give the same weights, bit
            for bit, on one kind of CPU.
        threads: How many threads torch uses for each client, up to 1,024. By default it is torch's
            own number, or 1 on Ray.
        data: The data folder. By default it is `$METAMONKEY_DATA`, or else `./data`.
        device: Where models run, such as "cpu" or "cuda".
        engine: How clients are executed, from `COHORTS`.
        ray_address: An existing Ray cluster to run on.
        gpu_fraction: The share of a GPU that a Ray worker takes, so that several can use one.
            Studies and `flwr run` refuse it.
        plugins: Python files that register components of your own. Each may import the files beside
            it, and runs once in a process, so restart a notebook after editing one. A run records
            their hashes. Opening a run never loads them, but `--resume` does.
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
        """Every component that affects the trained weights."""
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
