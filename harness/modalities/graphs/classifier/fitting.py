"""Train a GAT on the labelled nodes of one graph."""

import math
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy import sparse
from torch import Tensor
from torch_geometric.data import Data

from ....core.devices import usable_device
from ....core.errors import InputError
from ....core.memory import check_memory
from ....core.randomness import borrowed_torch_generator, derive_seed
from ....core.registry import Component
from ....training.optimizers import OPTIMIZERS, OptimizerConfig, build_optimizer
from ..clusters import ClusterBatches
from ..gat import GAT
from .adjacency import edge_index_of, incoming
from .arrays import Features
from .receptive_field import ReceptiveField

DEFAULT_DECAY = 1e-3
WHOLE_GRAPH_EDGES = 500_000
PART_EDGES = 50_000

Share = Annotated[float, Field(ge=0, lt=1)]
Record = dict[str, float]

# Initial weights come from torch's global generator, which fits on several threads would share.
_INITIALISATION = threading.Lock()


class FitSettings(Component):
    """`GATClassifier`'s settings, checked."""

    hidden: PositiveInt
    heads: PositiveInt
    negative_slope: float
    dropout: Share
    feature_dropout: Share
    normalize: bool | None
    rescale: bool
    optimizer: str
    learning_rate: PositiveFloat | None
    weight_decay: NonNegativeFloat | None
    optimizer_options: dict[str, Any] | None
    max_grad_norm: PositiveFloat | None
    epochs: PositiveInt
    parts: PositiveInt | None
    parts_per_batch: PositiveInt | None
    recursive: bool
    cache_dir: Path | None
    validation_fraction: Share
    patience: PositiveInt | None
    n_neighbors: PositiveInt
    device: str | torch.device
    verbose: bool | int

    def optimizer_config(self) -> OptimizerConfig:
        kind = OPTIMIZERS[self.optimizer]
        decay = DEFAULT_DECAY if "weight_decay" in kind.honours else 0.0
        settings: dict[str, Any] = {
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate or 10 * kind.default_rate,
            "weight_decay": decay if self.weight_decay is None else self.weight_decay,
        }
        options = self.optimizer_options or {}
        for name in settings.keys() & options.keys():
            raise InputError(f"optimizer_options: {name} is a setting of the classifier itself.")
        return OptimizerConfig(**settings, **options)


class Fitting:
    """One fit, ready to run.

    `training` and `validation` hold each node's class number, or -1 where it is not one of theirs.
    """

    def __init__(
        self,
        settings: FitSettings,
        features: Features,
        graph: sparse.csr_array,
        training: np.ndarray,
        validation: np.ndarray,
        seed: int,
        cluster_seed: int,
    ) -> None:
        self._settings, self._features, self._training = settings, features, training
        self._device = usable_device(settings.device)
        self._scale = _unit_scale(features) if settings.rescale else 1.0
        with _INITIALISATION, borrowed_torch_generator(derive_seed(seed, "weights")):
            self._model = GAT(
                features.shape[1],
                int(max(training.max(), validation.max())) + 1,
                settings.hidden,
                settings.heads,
                settings.negative_slope,
                settings.dropout,
                settings.feature_dropout,
            ).to(self._device, torch.float32)
        self._optimizer = build_optimizer(self._model, settings.optimizer_config())
        self._generator = torch.Generator(self._device).manual_seed(derive_seed(seed, "dropout"))
        self._clusters = _cluster_batches(settings, graph, cluster_seed)
        self._whole = None if self._clusters else self._labelled(features, graph, training)
        self._validation = self._labelled(features, graph, validation)

    def run(self) -> tuple[GAT, list[Record], int]:
        """The model, which reads unscaled features, a record of each epoch, and the epoch kept."""
        history: list[Record] = []
        best_loss, best_epoch, best_weights = math.inf, 0, None
        for epoch in range(1, self._settings.epochs + 1):
            record = self._train() | self._validate()
            self._report(epoch, record)
            history.append({"epoch": epoch, **record})
            if self._validation is None:
                best_epoch = epoch
            elif record["validation_loss"] < best_loss:
                best_loss, best_epoch = record["validation_loss"], epoch
                best_weights = {k: v.clone() for k, v in self._model.state_dict().items()}
            elif epoch - best_epoch == self._settings.patience:
                break
        if best_weights is not None:
            self._model.load_state_dict(best_weights)
        self._model.zero_grad()
        self._model.conv1.lin.weight.detach().mul_(self._scale)
        return self._model.eval(), history, best_epoch

    @torch.enable_grad()
    def _train(self) -> Record:
        total_loss, right, count = 0.0, 0, 0
        for field, classes in self._batches():
            check_memory(
                field.training_bytes(self._model),
                "A training step on this graph",
                "Lower hidden, heads or parts_per_batch, or raise parts.",
                self._device,
            )
            self._optimizer.zero_grad()
            logits = field.training_logits(self._model, self._generator)
            loss = F.cross_entropy(logits, classes)
            loss.backward()
            if limit := self._settings.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(self._model.parameters(), limit)
            self._optimizer.step()
            total_loss += loss.item() * len(classes)
            right += int((logits.argmax(1) == classes).sum())
            count += len(classes)
        return {"loss": total_loss / count, "accuracy": right / count}

    def _validate(self) -> Record:
        if self._validation is None:
            return {}
        field, classes = self._validation
        logits = field.logits(self._model)
        return {
            "validation_loss": F.cross_entropy(logits, classes).item(),
            "validation_accuracy": int((logits.argmax(1) == classes).sum()) / len(classes),
        }

    def _report(self, epoch: int, record: Record) -> None:
        if self._settings.verbose:
            figures = ", ".join(f"{name} {value:.4f}" for name, value in record.items())
            print(f"epoch {epoch}: {figures}", flush=True)
        if not all(map(math.isfinite, record.values())):
            raise InputError(
                f"The loss is not finite in epoch {epoch}. Lower learning_rate, or set "
                "max_grad_norm."
            )

    def _batches(self) -> Iterator[tuple[ReceptiveField, Tensor]]:
        if self._whole:
            yield self._whole
        for batch in self._clusters or ():
            nodes, (sources, targets) = batch.n_id.numpy(), batch.edge_index.numpy()
            graph = incoming(sources, targets, len(nodes))
            if labelled := self._labelled(self._features[nodes], graph, self._training[nodes]):
                yield labelled

    def _labelled(
        self, features: Features, graph: sparse.csr_array, classes: np.ndarray
    ) -> tuple[ReceptiveField, Tensor] | None:
        nodes = np.flatnonzero(classes >= 0)
        if not len(nodes):
            return None
        field = ReceptiveField(features, graph, nodes, self._device, self._scale)
        return field, torch.from_numpy(classes[nodes]).to(self._device)


def _unit_scale(features: Features) -> float:
    """The factor that gives the rows a mean squared length of 1."""
    values = features.ravel() if isinstance(features, np.ndarray) else features.data
    squares = float(np.einsum("i,i->", values, values, dtype=np.float64))
    return math.sqrt(features.shape[0] / squares) if squares else 1.0


def _cluster_batches(
    settings: FitSettings, graph: sparse.csr_array, seed: int
) -> ClusterBatches | None:
    count = graph.shape[0]
    by_size = 1 if graph.nnz <= WHOLE_GRAPH_EDGES else min(count, graph.nnz // PART_EDGES)
    parts = settings.parts or by_size
    parts_per_batch = settings.parts_per_batch or min(4, math.ceil(parts / 4))
    if parts == parts_per_batch == 1:
        for name in ("recursive", "cache_dir"):
            if getattr(settings, name):
                message = f"{name} has no effect, since the graph is trained on whole. Set parts."
                warnings.warn(message, stacklevel=4)
        return None
    return ClusterBatches(
        Data(edge_index=edge_index_of(graph), num_nodes=count),
        parts,
        parts_per_batch,
        recursive=settings.recursive,
        seed=seed,
        cache_dir=settings.cache_dir,
    )
