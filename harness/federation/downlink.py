"""What the server sends, as clients get it."""

from ..channel.compressor import Compressor
from ..channel.messages import Broadcast, joined, parted
from ..channel.payload import to_bytes
from ..core.randomness import torch_stream


def sent_down(
    broadcast: Broadcast, compressor: Compressor, seed: int, server_round: int
) -> tuple[Broadcast, int]:
    """`broadcast` after the compressor, and its size in bytes. Statistics travel as they are."""
    tensors = joined(broadcast.weights, broadcast.extras)
    payload = compressor.compress(tensors, torch_stream(seed, "downlink", server_round))
    size = len(to_bytes(payload))
    if broadcast.statistics:
        size += len(to_bytes(broadcast.statistics))
    if compressor.lossless:
        return broadcast, size
    weights, extras = parted(compressor.decompress(payload, like=tensors), broadcast.weights)
    return Broadcast(weights, extras, broadcast.statistics), size
