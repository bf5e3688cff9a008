"""Which arrays of a user's Flower messages are trained weights, statistics, constants or extras."""

from collections.abc import Collection
from dataclasses import dataclass

from flwr.app import ArrayRecord, RecordDict
from torch import nn

from meta import Params

from ..channel.messages import Broadcast
from ..core.errors import InputError, suggest
from ..models.state import check_real, trainable_parameters
from .records import to_tensors


@dataclass(frozen=True, eq=False)
class Sent:
    """The weights' record of a training message, as both ends of the channel read it.

    Attributes:
        names: The tensor that each key of the record stands for. Tied keys stand for one.
        broadcast: The tensors, by those names. All that are not trained count as statistics.
        assumptions: Sentences on what had to be guessed.
    """

    names: dict[str, str]
    broadcast: Broadcast
    assumptions: tuple[str, ...]

    @property
    def trained_keys(self) -> list[str]:
        """One key for each trained weight."""
        first = {name: key for key, name in reversed(self.names.items())}
        return [first[name] for name in self.broadcast.weights]


class Layout:
    """Reads records. It keeps a model's names and shapes alone, since a mod travels to workers."""

    def __init__(
        self, model: nn.Module | None, buffers: Collection[str] | None, arrayrecord_key: str
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(buffers, str):
            raise InputError(f"buffers must be a collection of names, such as [{buffers!r}].")
        self._key = arrayrecord_key
        self._buffers = None if buffers is None else set(buffers)
        self._has_model = model is not None
        model = nn.Module() if model is None else model
        state = model.state_dict(keep_vars=True)
        first = {id(tensor): name for name, tensor in reversed(state.items())}
        self._first_names = {name: first[id(tensor)] for name, tensor in state.items()}
        self._shapes = {name: getattr(tensor, "shape", None) for name, tensor in state.items()}
        self._trained = list(trainable_parameters(model))
        self._parameters = [name for name, _ in model.named_parameters()]
        self.frozen = set(self._parameters) - set(self._trained)

    def weights_key(self, content: RecordDict) -> str:
        """Which of a message's ArrayRecords holds the weights."""
        keys = list(content.array_records)
        if len(keys) != 1 and self._key not in keys:
            raise InputError(
                f"A training message holds the ArrayRecords {keys}, and none is {self._key!r}. "
                "Give the key of the weights as arrayrecord_key=."
            )
        return self._key if self._key in keys else keys[0]

    def read(self, record: ArrayRecord) -> Sent:
        arrays = to_tensors(record)
        is_list = list(arrays) == list(map(str, range(len(arrays))))
        names = self._names_in_model(arrays, is_list) if self._has_model else {k: k for k in arrays}
        # Of tied arrays the last counts, as in load_state_dict.
        tensors = {name: arrays[key] for key, name in names.items()}
        untrained = self._untrained(tensors)
        weights = {name: t for name, t in tensors.items() if name not in untrained}
        if not weights:
            raise InputError("A training message holds no weight that is trained.")
        check_real(weights)
        statistics = {name: t for name, t in tensors.items() if name in untrained}

        assumptions = []
        if is_list and not self._has_model:
            assumptions.append(
                "The arrays have no names, so those of floats are taken for trained weights. Any "
                "BatchNorm statistics among them are compressed and defended too, which can drive "
                "a variance below zero. Pass model= to channel_mod and ChannelStrategy."
            )
        if surplus := len(arrays) - len(names):
            assumptions.append(f"The last {surplus} arrays are not the model's: they are extras.")
        if unsent := [name for name in self._trained if name not in tensors]:
            assumptions.append(
                f"The server does not send {unsent[0]!r}, so a client's need not be the model's."
            )
        return Sent(names, Broadcast(weights, statistics=statistics), tuple(assumptions))

    def _names_in_model(self, arrays: Params, is_list: bool) -> dict[str, str]:
        if not is_list:
            if unknown := [key for key in arrays if key not in self._shapes]:
                hint = suggest(unknown[0], self._shapes)
                raise InputError(f"The model has no tensor {unknown[0]!r}. {hint}")
            if others := [key for key, t in arrays.items() if t.shape != self._shapes[key]]:
                raise InputError(f"{others[0]!r} has another shape in the model.")
            return {key: self._first_names[key] for key in arrays}
        shapes = [array.shape for array in arrays.values()]
        for order in list(self._shapes), self._parameters, self._trained:
            if [self._shapes[name] for name in order] == shapes[: len(order)]:
                return {str(at): self._first_names[name] for at, name in enumerate(order)}
        raise InputError(
            f"The {len(shapes)} arrays of a training message do not start with the shapes of the "
            "model's state_dict(), of its parameters(), or of those that are not frozen."
        )

    def _untrained(self, tensors: Params) -> set[str]:
        named = {self._first_names.get(name, name) for name in self._buffers or ()}
        if unknown := named - tensors.keys() - self._shapes.keys():
            hint = suggest(str(min(unknown)), tensors)
            raise InputError(f"buffers: the server sends no {min(unknown)!r}. {hint}")
        if self._has_model:
            return named | (tensors.keys() - set(self._trained))
        # An infinity, as in an attention mask, cannot be the result of training.
        named |= {name for name, tensor in tensors.items() if tensor.isinf().any()}
        if self._buffers is not None:
            return named
        return named | {
            name
            for name, tensor in tensors.items()
            if name.endswith(("running_mean", "running_var"))
            or not (tensor.is_floating_point() or tensor.is_complex())
        }
