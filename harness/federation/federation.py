"""A federation's data, model and schedule: all that follows from its config and seed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..aggregation.aggregator import ServerState
from ..channel.messages import for_the_wire
from ..core.devices import usable_device
from ..core.errors import suggest
from ..core.kernels import repeatable_kernels
from ..core.randomness import numpy_stream, torch_stream
from ..core.registry import SettingError
from ..core.sharing import share_frozen
from ..data.dataset import LoadedData, data_root
from ..data.partitions import share_out, sharing_caveats
from ..modalities.examples import Examples
from ..models.architecture import Blueprint, has_base
from ..models.copying import copy_model
from ..models.state import check_real, for_training, named_tensors, trainable_parameters
from ..tasks.classification import doubts_about_classes
from ..tasks.task import is_labelled
from ..training.defended import check_defences, idle_defences
from ..training.local import LocalTraining
from .config import FederationConfig
from .guarantee import Guarantees
from .participation import Participation
from .trial import check_model, fewest_examples, roles_in, with_whole_batches


class Federation:
    """Loads the data, shares it out, and refuses settings that cannot work with it.

    The server and every worker build one from the same config, and agree on all of it.

    Attributes:
        config: The one given, with the number of clients that the partition made, and the
            version of a pretrained model.
        task: The config's, with its open settings fitted to the test set.
        metrics: The names of the task's metrics.
        roles: Which of the model's tensors are trained, and which are statistics.
        local: The names of those that each client keeps to itself.
        shared: The names of those that the server sends.
        fewest_examples: The smallest batch that the model trains on.
        most_examples: The most that a client trains on in a round.
        byzantine: The clients that work against it.
        caveats: Sentences on settings that may not do what the user expects.
    """

    @repeatable_kernels()
    def __init__(self, config: FederationConfig, data: LoadedData | None = None) -> None:
        self.config = config = config.model_copy(update={"model": config.model.pinned()})
        self.channel = config.channel
        self.algorithm, self.aggregator, self.training = config.parts()
        self.device = usable_device(config.device)
        dataset = config.dataset.for_model(config.model)
        self.data = data or dataset.load_for(data_root(config.data), config.task)
        self.caveats = list(self.data.caveats)
        self._shared_model: nn.Module | None = None
        self._share_out()
        self._fit_task()
        self._try_model()
        self._account()
        self._disturb()
        self.initial_server_state()

    def new_model(self) -> nn.Module:
        """The global model before round 1, in the mode that clients train it in."""
        if self._shared_model is not None:
            return copy_model(self._shared_model)
        model = for_training(self.blueprint.build(self.config.seed).to(self.device))
        if not has_base(model, self.blueprint):
            return model
        self._shared_model = share_frozen(model)
        return copy_model(model)

    def initial_server_state(self) -> ServerState:
        tensors = named_tensors(self.new_model())
        weights = for_the_wire({n: tensors[n] for n in self.roles.trained if n in self.shared})
        extras = for_the_wire(self.algorithm.initial_extras(weights))
        server = ServerState(0, len(self.active), weights, extras)
        return replace(
            server, memory=self.aggregator.initial_memory(server, self.participation.per_round)
        )

    def training_in(self, server_round: int) -> LocalTraining:
        """With that round's learning rate."""
        config, optimizer, done = self.config, self.training.optimizer, server_round - 1
        rate = optimizer.learning_rate * config.rate_decay**done
        if config.rate_schedule is not None:
            rate *= config.rate_schedule.factor(done, config.rounds)
        if rate == optimizer.learning_rate:
            return self.training
        optimizer = optimizer.model_copy(update={"learning_rate": rate})
        return self.training.model_copy(update={"optimizer": optimizer})

    def training_count(self, client: int) -> int:
        """How many examples a client does not hold out: at least one, and all but at least one."""
        count, personalisation = self._counts[client], self.config.personalisation
        if personalisation is None or count < 2:
            return count
        return min(count - 1, max(1, round(count * (1 - personalisation.holdout))))

    def measured_clients(self) -> list[int]:
        """Those whose personalised accuracy is measured."""
        able = [c for c, count in enumerate(self._counts) if self.training_count(c) < count]
        most = self.config.personalisation and self.config.personalisation.clients
        order = numpy_stream(self.config.seed, "measured").permutation(able)
        return sorted(order[:most].tolist())

    def draw(self, client: int, server_round: int) -> Examples:
        """The examples that a client trains on in a round, in the order of its batches."""
        stream = torch_stream(self.config.seed, "shuffle", server_round, client)
        order = torch.randperm(self.training_count(client), generator=stream)
        if self.config.max_examples:
            order = order[: self.config.max_examples]
        if self.config.personalisation:
            order = self.holdout_order(client)[order]
        return self.prepared(client, self.data.part_of_shard(self.shards[client], order), stream)

    def prepared(self, client: int, examples: Examples, stream: torch.Generator) -> Examples:
        """Some of a client's examples as it trains on them: augmented, in order, on the device."""
        for augmentation in self.config.augment:
            examples = augmentation.apply(examples, stream)
        if client in self.byzantine and self.config.byzantine is not None:
            examples = self.config.byzantine.corrupt_examples(examples, len(self.data.class_names))
        return examples.in_batches(self.training.schedule(len(examples)), stream).to(self.device)

    def scored_examples(self, client: int) -> Examples:
        """A sample of those that a client holds out or, where it holds none out, of all its own."""
        order, count = self.holdout_order(client), self.training_count(client)
        order = order[count:] if count < len(order) else order
        most = self.data.scored_per_client(len(self.active))
        return self.data.part_of_shard(self.shards[client], order[:most])

    def split(self, client: int) -> tuple[Examples, Examples]:
        """A client's training examples, and those that it holds out."""
        examples = self.data.shard(torch.from_numpy(self.shards[client]))
        order, count = self.holdout_order(client), self.training_count(client)
        return examples.subset(order[:count]), examples.subset(order[count:])

    def holdout_order(self, client: int) -> Tensor:
        stream = torch_stream(self.config.seed, "holdout", client)
        return torch.randperm(self._counts[client], generator=stream)

    def _share_out(self) -> None:
        config = self.config
        rng = numpy_stream(config.seed, "partition")
        self.shards = share_out(config.partition, self.data, config.clients, rng)
        self.caveats += sharing_caveats(self.shards, self.data)
        if (clients := len(self.shards)) != config.clients:
            if "clients" in config.model_fields_set:
                raise SettingError(
                    "clients",
                    f"the partition makes {clients}, not {config.clients}. Leave this setting out.",
                )
            self.config = config.model_copy(update={"clients": clients})
        labelled = is_labelled(self.data.row_labels).numpy()
        self._counts = [int(labelled[rows].sum()) for rows in self.shards]
        self.active = np.flatnonzero(self._counts)
        self.participation = Participation(self.config, self.active)
        if config.personalisation and not self.measured_clients():
            raise SettingError("personalisation", "no client has examples enough to hold one out.")

    def _fit_task(self) -> None:
        config, names = self.config, self.data.class_names
        outputs = self.data.output_size(config.task)
        self.task = config.task.fitted(self.data.test_examples().labels)
        self.blueprint = Blueprint(
            architecture=config.model.for_task(config.task),
            inputs=self.data.inputs,
            classes=outputs,
            defences=config.defences,
        )
        if "task" not in config.model_fields_set:
            self.caveats += doubts_about_classes(names)

    def _try_model(self) -> None:
        config, model = self.config, self.new_model()
        self.training.check(model)
        trained = trainable_parameters(model).values()
        if config.capture.rounds and torch.bfloat16 in {weight.dtype for weight in trained}:
            raise SettingError(
                "capture", "a bfloat16 model's updates travel as float32, and cannot be captured."
            )
        examples = self.data.test_examples().subset(slice(2)).to(self.device)
        self.metrics = check_model(model, self.task, examples, self.blueprint.classes)
        largest = max(map(self.training_count, self.active.tolist()))
        self.most_examples = largest = min(largest, config.max_examples or largest)
        self.fewest_examples = fewest_examples(model, examples)
        self.training = with_whole_batches(self.training, self.fewest_examples, largest)
        check_defences(config.defences, model, examples)
        self.caveats += idle_defences(config.defences, self.training.largest_batch(largest))
        self.roles = roles_in(model, self.task, examples, len(self.training.schedule(largest)))
        self._choose_local(model)

    def _choose_local(self, model: nn.Module) -> None:
        config, roles, tensors = self.config, self.roles, named_tensors(model)
        changing = (*roles.trained, *roles.statistics)
        check_real({name: tensors[name] for name in changing})
        local = set(self.algorithm.local_weights(model))
        if unknown := sorted(local - tensors.keys()):
            raise SettingError(
                "strategy", f"the model has no {unknown[0]!r}. {suggest(unknown[0], tensors)}"
            )
        if config.batch_norm == "local":
            if not dict(model.named_buffers()):
                raise SettingError("batch_norm", "this model has no statistics to keep local.")
            local.update(roles.statistics)
        self.local = tuple(name for name in changing if name in local)
        self.shared = frozenset(changing) - local
        if self.shared.isdisjoint(roles.trained):
            raise SettingError("strategy", "it keeps every weight local, so nothing is shared.")
        if "statistics" in config.capture.grants and self.shared.isdisjoint(roles.statistics):
            raise SettingError("capture.grants", "this model has no statistics to grant.")
        if local.intersection(roles.trained):
            self.caveats.append(
                "Clients keep some weights to themselves. The global model has those as they were "
                "initialised, so judge it by the scores on clients' own data."
            )

    def _account(self) -> None:
        statistics, coupling = self.roles.statistics, self.data.inputs.coupling
        if statistics and not coupling:
            coupling = "one example can shape the others' gradients through the model's buffers."
        self.guarantees = Guarantees(
            self.config,
            self.participation,
            np.array([self.training_count(client) for client in range(len(self.shards))]),
            statistics_travel=not self.shared.isdisjoint(statistics),
            coupling=coupling,
        )
        self.aggregator = self.guarantees.aggregator
        rule = self.guarantees.config.parts()[2].rule
        self.training = self.training.model_copy(update={"rule": rule})

    def _disturb(self) -> None:
        config = self.config
        self.byzantine: frozenset[int] = frozenset()
        if config.byzantine is not None:
            rng = numpy_stream(config.seed, "byzantine")
            self.byzantine = config.byzantine.choose(self.active, self.task, rng)
        if config.augment:
            self.draw(int(self.active[0]), 1)  # Each refuses examples that it does not suit.
        if config.downlink.distortion().masked:
            self.caveats.append(
                "The downlink's compressor leaves entries out, and it carries the weights "
                "themselves, so clients start with those at zero. Prefer quantize or cast."
            )
