"""The ways to come by an Observation."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from meta import Params
from meta.params import LossFunction

from ..channel.channel import Channel
from ..channel.parts import check_shapes
from ..channel.payload import fingerprint
from ..core.errors import InputError, suggest
from ..modalities.inputs import Inputs
from ..models.copying import copy_model
from ..models.state import tracking_norms, trainable_parameters
from ..pretrained.calling import by_own_names
from ..training.local import LocalTraining
from .files import read_observation, write_observation
from .message import ObservedMessage
from .sums import RunningSum


class Observation(ObservedMessage):
    """What a server knows of one message: never the data, a residual or the run's seed.

    Make one with `from_gradient`, `from_weights`, `from_sum` or `load`, or capture one in a
    federation.

    Attributes:
        model: A copy of the client's model at the broadcast weights, in the client's mode.
            The parameters that the message does not cover are frozen.
        payload: The bytes that arrived.
        update: What they decompress to: a gradient, or starting weights minus final weights.
        inputs: What the model takes.
        training: The client's steps. None means that the message is one gradient.
        channel: The defences and the compressor.
        loss_fn: The client's loss: a function, or a `Task`.
        labels: The labels, if the threat model grants them.
        statistics: The model's buffers after the client's steps, if it grants those.
        blueprint: How to rebuild the model, if it is a registered one.
        caveats: Sentences on where the client differed from what is recorded here.
        clients: For the sum of several clients, how many examples each holds. `update` is then
            their mean, weighted by those numbers, and `inputs` counts the examples of all. A
            graph's examples are its labelled nodes.
        algorithm: The client's, if it did more than follow `training`. It ran as `client` in
            `round`, on `broadcast_extras`.
        algorithm_state: What it started from, if the server can tell that from earlier messages.
        extras: What that algorithm sent beside the update.
        local_weights: The names of the parameters that the client trained and did not send.
        probe: Whether it is a side message, which was made for the audit and never reached the
            aggregator.
        crafted: Whether the server chose the weights of `model`, to make the message leak.
    """

    @classmethod
    def from_gradient(
        cls,
        model: nn.Module,
        gradient: Mapping[str, Tensor | None],
        inputs: Inputs,
        *,
        labels: Tensor | None = None,
        statistics: Params | None = None,
        loss_fn: LossFunction = cross_entropy,
        channel: Channel | None = None,
        seed: int = 0,
    ) -> "Observation":
        """Observe one gradient.

        Args:
            model: At the weights where the gradient was taken. Its mode is the client's.
            gradient: By parameter name. It may cover only some of them.
            inputs: What the model takes, such as an `ImageInput`.
            labels: Grants the labels.
            statistics: Grants the buffers as the client's forward pass left them. `model` must
                then hold them as they were before it.
            loss_fn: A `Task`, or `(outputs, targets) -> scalar`. Mean cross-entropy by default,
                which for a causal Hugging Face model is the task `next-token`.
            channel: Sends the gradient through these defences and this compressor first.
                Their batch and gradient stages are recorded as having run already.
            seed: Fixes the channel's noise. It is not kept.

        Examples:
            >>> import torch
            >>> from harness import ImageInput
            >>> model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            >>> cross_entropy(model(torch.rand(1, 1, 8, 8)), torch.tensor([3])).backward()
            >>> gradient = {name: weight.grad for name, weight in model.named_parameters()}
            >>> observation = Observation.from_gradient(model, gradient, ImageInput((1, 8, 8)))
        """
        if not isinstance(gradient, Mapping):
            raise InputError(
                "gradient must map parameter names to tensors, such as "
                "{name: weight.grad for name, weight in model.named_parameters()}."
            )
        update = {name: grad for name, grad in gradient.items() if grad is not None}
        public = _public_copy(model, update, keep_statistics=statistics is not None)
        # In the model's order, in which an attacker runs a defence that depends on it.
        update = {name: update[name] for name in trainable_parameters(public)}
        return cls(
            model=public,
            inputs=inputs,
            labels=labels,
            statistics=statistics,
            loss_fn=loss_fn,
            **_sent(public, update, channel, seed),
        )

    @classmethod
    def from_weights(
        cls,
        model: nn.Module,
        after: Mapping[str, Tensor] | nn.Module,
        inputs: Inputs,
        training: LocalTraining,
        *,
        labels: Tensor | None = None,
        statistics: bool = False,
        loss_fn: LossFunction = cross_entropy,
        channel: Channel | None = None,
        seed: int = 0,
    ) -> "Observation":
        """Observe the reply of a client that trained for some steps, as in FedAvg.

        Args:
            model: The model at the weights that the server sent. Its mode is the client's.
            after: The weights that the client returned, as a state dict, a module, or an adapter as
                PEFT saves it.
            inputs: What the model takes, and how many examples the client holds.
            training: The steps that took the weights of `model` to `after`.
            labels: Grants the labels, in the form that the loss took them.
            statistics: Grants the buffers of `after`, such as BatchNorm's running statistics.
            loss_fn: The client's loss, as for `from_gradient`.
            channel: Sends the update through these defences and this compressor first.
            seed: Fixes the channel's noise. It is not kept.
        """
        final = after.state_dict() if isinstance(after, nn.Module) else by_own_names(model, after)
        start = trainable_parameters(model)
        known = model.state_dict()
        like = start | {name: known[name] for name in final if name in known}
        check_shapes({name: t.shape for name, t in final.items()}, like, "after")
        update = {
            name: (weight - final[name].to(weight)).detach() for name, weight in start.items()
        }
        buffers = {name: final[name] for name, _ in model.named_buffers() if name in final}
        if statistics and not buffers:
            raise InputError("statistics=True, but `after` holds none of the model's buffers.")
        public = _public_copy(model, update, keep_statistics=statistics)
        return cls(
            model=public,
            inputs=inputs,
            training=training,
            labels=labels,
            statistics=buffers if statistics else None,
            loss_fn=loss_fn,
            **_sent(public, update, channel, seed),
        )

    @classmethod
    def from_sum(cls, observations: Sequence["Observation"]) -> "Observation":
        """Observe only the sum of these clients' messages, as under secure aggregation.

        They must share their weights and settings. Each is weighted by its number of examples, as
        FedAvg does. Labels are granted if every client's are, and statistics never.
        """
        if not observations:
            raise InputError("A sum needs at least one observation.")
        counts = []
        for position, one in enumerate(observations):
            if one.inputs.known_count is None or one.clients is not None:
                raise InputError(
                    f"Observation {position} is not that of one client with a known number of "
                    "examples."
                )
            counts.append(one.inputs.known_count)
        total = RunningSum(observations[0], counts[0])
        for one, count in zip(observations[1:], counts[1:], strict=True):
            total.add(one, count)
        return total.result()

    def save(self, path: str | PathLike[str], *, standalone: bool = True) -> None:
        """Write one safetensors file, which is enough to attack on another machine.

        With `standalone=False`, as in a run, it names a pretrained base and does not copy it.
        """
        write_observation(self, Path(path), standalone)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        model: nn.Module | None = None,
        loss_fn: LossFunction | None = None,
        base: str | PathLike[str] | None = None,
    ) -> "Observation":
        """Read what `save` wrote. No code in the file is run, so code of your own is passed here.

        Args:
            path: The file.
            model: A model of the same structure, unless the client's was a registered one.
            loss_fn: The client's loss, unless it was cross-entropy or a registered task.
            base: Where the pretrained base that the file names is now, if it has moved.
        """
        return read_observation(cls, Path(path), model, loss_fn, base)


def _sent(model: nn.Module, update: Params, channel: Channel | None, seed: int) -> dict[str, Any]:
    channel = channel or Channel()
    dense = {name: t.to_dense() for name, t in update.items()}
    payload, _ = channel.send(dense, origin=fingerprint(trainable_parameters(model)), seed=seed)
    return {"channel": channel, "payload": payload}


def _public_copy(model: nn.Module, update: Params, keep_statistics: bool) -> nn.Module:
    """A copy without what the client's own forward pass may have left in the model."""
    names = dict(model.named_parameters())
    if unknown := sorted(update.keys() - names.keys()):
        raise InputError(f"The model has no parameter {unknown[0]!r}. {suggest(unknown[0], names)}")
    if not update:
        raise InputError("The gradient holds no tensors. Was backward() called?")
    public = copy_model(model)
    for name, parameter in public.named_parameters():
        parameter.requires_grad_(name in update)
        parameter.grad = None
    for norm in () if keep_statistics else tracking_norms(public).values():
        norm.reset_running_stats()
    return public
