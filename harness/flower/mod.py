"""The client's end of a channel, in a Flower app of the user's own."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod
from torch import nn

from meta import Params

from ..channel.channel import Channel
from ..channel.defences import DEFENCES, TRAINING_STAGES
from ..channel.messages import encode, joined
from ..channel.payload import from_bytes, to_bytes
from ..core.errors import InputError
from ..core.randomness import derive_seed, secret_seed
from ..models.state import check_real, same_values
from .envelope import Extra, Sender, defences_text, sealed
from .internals import has_failed_status
from .layout import Layout, Sent
from .records import bytes_record, record_bytes, to_tensors

SET_UP_WRONGLY = "channel_mod cannot read this app's messages."
_RESIDUAL = "metamonkey.residual"
_ROUND = "server-round"
_log = logging.getLogger("flwr")


def channel_mod(
    channel: Channel,
    *,
    seed: int | None = None,
    buffers: Collection[str] | None = None,
    model: nn.Module | None = None,
    arrayrecord_key: str = "arrays",
) -> Mod:
    """A mod for a Flower `ClientApp`, which sends its training replies through `channel`.

    It works with the Message API and with a `NumPyClient`. Put it first in `mods`. The ServerApp
    must wrap its strategy in `ChannelStrategy`, with the same `channel`, `buffers`, `model` and
    `arrayrecord_key`. That class also describes what bypasses the channel.

    The residual of error feedback is kept in the client's `Context.state`.

    Args:
        channel: The defences and the compressor. A defence that acts on the model or inside
            training steps is refused, since a mod does not see those.
        seed: Makes noise repeatable, for simulations. Whoever knows or guesses it can remove the
            noise. By default, each message draws 256 bits from the operating system. They seed a
            Mersenne Twister, which is not a cryptographic generator.
        buffers: The names of tensors that are not trained.
        model: A model of the structure that the clients train.
        arrayrecord_key: Which of several records holds the weights.
    """
    stages = "defend_model", *TRAINING_STAGES
    if inner := [defence for defence in channel.defences if defence.overrides(*stages)]:
        raise InputError(
            f"The defence {DEFENCES.name_of(inner[0])!r} acts inside training steps, which "
            "a mod does not see. Leave it out of the mod's channel, and train with "
            "LocalTraining.run(..., defences=[...])."
        )
    layout = Layout(model, buffers, arrayrecord_key)

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        kind = message.metadata.message_type
        if kind.partition(".")[0] != "train":
            reply = call_next(message, context)
            if channel.defences and reply.has_content() and reply.content.array_records:
                _log.warning("The arrays of a %r reply go around the channel's defences.", kind)
            return reply
        with _as_fault_of_set_up():
            sent = layout.read(message.content.array_records[layout.weights_key(message.content)])
        noise_seed = secret_seed()
        if seed is not None:
            # Seeded by the weights as well, so that no two rounds share their noise.
            indices = _server_round(message), partition_id(context)
            noise_seed = derive_seed(seed, f"channel {sent.broadcast.origin}", *indices)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        content = reply.content
        if has_failed_status(content):
            content.update(dict.fromkeys(content.array_records, ArrayRecord()))
            return reply
        with _as_fault_of_set_up():
            key = layout.weights_key(content)
            final, extras = _take_arrays(content, key, sent, layout.frozen)
        update = {name: start - final[name] for name, start in sent.broadcast.weights.items()}
        update = joined(update, {extra.name: t.to(extra.carrier) for extra, t in extras.items()})
        residual = _residual(context, update)
        files, residual = encode(
            sent.broadcast, channel, update, final, seed=noise_seed, residual=residual
        )
        if residual:
            context.state[_RESIDUAL] = bytes_record({"residual": to_bytes(residual)})
        sender = Sender(
            client=partition_id(context),
            defences=defences_text(channel),
            error_feedback=channel.error_feedback,
            extras=tuple(extras),
        )
        content[key] = sealed(sender, files)
        return reply

    return mod


def partition_id(context: Context) -> int:
    return int(context.node_config.get("partition-id", context.node_id))


def set_server_round(content: RecordDict, number: int) -> None:
    """Flower's own strategies say it, but a user's need not, and a client's noise depends on it."""
    # Not in a record of its own, since Flower's clipping mods refuse a second one.
    if not content.config_records:
        content["metamonkey.config"] = ConfigRecord()
    next(iter(content.config_records.values()))[_ROUND] = number


def _server_round(message: Message) -> int:
    for record in message.content.config_records.values():
        if isinstance(number := record.get(_ROUND), int):
            return number
    group = message.metadata.group_id  # Where the legacy server says it.
    return int(group) if group.isdecimal() else 0


@contextmanager
def _as_fault_of_set_up() -> Iterator[None]:
    """Only an error's text reaches the server, which must tell these from a client's bad luck."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{SET_UP_WRONGLY} {error}") from None


def _take_arrays(
    content: RecordDict, weights_key: str, sent: Sent, frozen: set[str]
) -> tuple[Params, dict[Extra, torch.Tensor]]:
    """Remove every array from a reply: the final values of those that were sent, and the others."""
    start = sent.broadcast.weights | sent.broadcast.statistics
    final, extras = {}, {}
    for record, arrays in list(content.array_records.items()):
        for key, tensor in to_tensors(arrays).items():
            if record == weights_key and key in sent.names:
                final[sent.names[key]] = tensor
            else:
                check_real({key: tensor})
                dtype = str(tensor.dtype).removeprefix("torch.")
                extras[Extra(record, key, tuple(tensor.shape), dtype)] = tensor  # type: ignore[arg-type]
        if record == weights_key or arrays:
            del content[record]
    if missing := sent.broadcast.weights.keys() - final.keys():
        raise InputError(f"The reply lacks {min(missing)!r}, which the server sent.")
    if others := [name for name, tensor in final.items() if tensor.shape != start[name].shape]:
        raise InputError(f"The reply's {others[0]!r} has another shape than the server's.")
    if moved := [
        n for n in final if n in frozen and not same_values(start[n], final[n].to(start[n]))
    ]:
        raise InputError(f"The client changed {moved[0]!r}, which is frozen in model=.")
    return final, extras


def _residual(context: Context, update: Params) -> Params | None:
    """Zero for an array that the last reply lacked."""
    if not (record := context.state.array_records.get(_RESIDUAL)):
        return None
    kept = from_bytes(record_bytes(record)["residual"])[0]
    return {
        name: kept[name] if name in kept and kept[name].shape == t.shape else torch.zeros_like(t)
        for name, t in update.items()
    }
