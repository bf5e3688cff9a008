"""The client's end of a channel, in a Flower app of the user's own."""

import json
from collections.abc import Collection

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod

from ..channel.channel import Channel
from ..channel.defences import DEFENCES, TRAINING_STAGES
from ..channel.messages import Broadcast, encode
from ..channel.payload import from_bytes, to_bytes
from ..core.errors import InputError
from ..core.randomness import derive_seed, secret_seed
from ..models.state import check_real
from .records import bytes_record, only_arrays, record_bytes, to_tensors

SENDER = "metamonkey.sender"
_RESIDUAL = "metamonkey.residual"
_ROUND = "server-round"


def channel_mod(
    channel: Channel, *, seed: int | None = None, buffers: Collection[str] | None = None
) -> Mod:
    """A mod for any Flower ClientApp: its training replies travel through `channel`.

    The ServerApp wraps its strategy in `ChannelStrategy`, with the same channel.

    Args:
        channel: The defences and the compressor.
        seed: Makes noise repeatable, for simulations. Whoever knows or guesses it can remove the
            noise. By default each message draws 256 bits from the operating system.
        buffers: The same names as `ChannelStrategy` has.
    """
    for defence in channel.defences:
        if defence.overrides(*TRAINING_STAGES):
            raise InputError(
                f"The defence {DEFENCES.name_of(defence)!r} acts inside training steps, which "
                "a mod does not see. Leave it out of the mod's channel, and train with "
                "LocalTraining.run(..., defences=[...])."
            )

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if message.metadata.message_type.partition(".")[0] != "train":
            return call_next(message, context)
        broadcast = read_broadcast(only_arrays(message.content)[1], buffers)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        noise_seed = secret_seed()
        if seed is not None:
            # Seeded by the weights as well, so that no two rounds share their noise.
            indices = _server_round(message), partition_id(context)
            noise_seed = derive_seed(seed, f"channel {broadcast.origin}", *indices)
        key, record = only_arrays(reply.content)
        final = to_tensors(record)
        if missing := broadcast.weights.keys() - final.keys():
            raise InputError(f"The reply lacks {min(missing)!r}, which the server sent.")
        update = {name: start - final[name] for name, start in broadcast.weights.items()}
        kept = context.state.array_records.get(_RESIDUAL)
        residual = from_bytes(record_bytes(kept)["residual"])[0] if kept else None
        files, residual = encode(
            broadcast, channel, update, final, seed=noise_seed, residual=residual
        )
        if residual:
            context.state[_RESIDUAL] = bytes_record({"residual": to_bytes(residual)})
        reply.content[key] = bytes_record(files)
        # Node ids change from run to run, so a reply says which client it is from.
        reply.content[SENDER] = ConfigRecord(
            {"partition-id": partition_id(context), "defences": defences_text(channel)}
        )
        return reply

    return mod


def read_broadcast(record: ArrayRecord, buffers: Collection[str] | None) -> Broadcast:
    """Tell the weights from the tensors that go around the channel, with no model at hand.

    A tensor that holds an infinity, such as an attention mask, cannot be a trained one. Without
    `buffers`, nor is an integer tensor or one with a name of BatchNorm's statistics.
    """
    tensors = to_tensors(record)
    untrained = {name for name, tensor in tensors.items() if tensor.isinf().any()}
    if buffers is None:
        buffers = {
            name
            for name, tensor in tensors.items()
            if name.endswith(("running_mean", "running_var"))
            or not (tensor.is_floating_point() or tensor.is_complex())
        }
    untrained.update(buffers)
    weights = {name: t for name, t in tensors.items() if name not in untrained}
    check_real(weights)
    return Broadcast(weights, statistics={n: t for n, t in tensors.items() if n in untrained})


def defences_text(channel: Channel) -> str:
    """Those that act on the update."""
    stages = [defence for defence in channel.defences if defence.overrides("apply")]
    return json.dumps(list(map(DEFENCES.describe, stages)))


def partition_id(context: Context) -> int:
    return int(context.node_config.get("partition-id", context.node_id))


def set_server_round(content: RecordDict, number: int) -> None:
    """Flower's own strategies say it, but a user's need not, and a client's noise depends on it."""
    # Not in a record of its own, since Flower's clipping mods refuse a second one.
    if not content.config_records:
        content["metamonkey.config"] = ConfigRecord()
    next(iter(content.config_records.values()))[_ROUND] = number


def _server_round(message: Message) -> int:
    for record in message.content.values():
        if isinstance(record, ConfigRecord) and isinstance(number := record.get(_ROUND), int):
            return number
    return 0
