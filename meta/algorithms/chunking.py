"""How many tasks run at once, and what happens when a stack of them fails."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .tasks import Chunk, tensors_of

Result = TypeVar("Result")

# Sizes are rough counts of the numbers that a chunk holds.
_ACTIVATIONS_PER_INPUT = 64
_FITS_CPU_CACHE = 2**24
_FITS_32_BIT_INDICES = 2**30
# Conv-4 takes 5 to 25 bytes for each number counted. The rest is left for other work.
_BYTES_PER_NUMBER = 64
_UNREPORTED_MEMORY = 2**33
# Memory may have been short only for a while, so full chunks are tried again after this many.
_CHUNKS_BEFORE_RETRY = 256


def task_size(weights: int, support: int, query: int, steps: int) -> int:
    """From how many numbers the model and one task's inputs hold."""
    per_step = weights + _ACTIVATIONS_PER_INPUT * support
    return max(1, per_step * max(1, steps) + _ACTIVATIONS_PER_INPUT * query)


def tasks_per_chunk(
    weights: int, support: int, query: int, steps: int, device: torch.device | None = None
) -> int:
    """By default, as many as fit a CPU's cache or an accelerator's memory."""
    room = _FITS_CPU_CACHE
    if device is not None and device.type != "cpu":
        room = min(_total_memory(device) // _BYTES_PER_NUMBER, _FITS_32_BIT_INDICES)
    return max(1, room // task_size(weights, support, query, steps))


def input_sizes(chunk: Chunk) -> tuple[int, int]:
    """How many numbers the support and the query inputs of each task in a stack hold."""
    support, query = (
        sum(x.shape[1:].numel() for x in tensors_of(batch[0]))
        for batch in (chunk.support, chunk.query)
    )
    return support, query


class MemoryCeiling:
    """Halves a stack that runs out of memory, and keeps the next ones that small."""

    def __init__(self) -> None:
        self._room = 0
        self._chunks_left = 0

    def run(
        self, work: Callable[[Chunk], Result], chunk: Chunk, size: int
    ) -> Iterator[tuple[Chunk, Result | None]]:
        """Do `work` on parts of `chunk`, whose tasks each have that `size`.

        A part that is one task, or that fails for another reason than memory, comes with None.
        """
        waiting = [chunk]
        while waiting:
            part = waiting.pop()
            count = len(part.positions)
            if self._chunks_left and count > (most := max(1, self._room // size)):
                waiting += reversed(list(part.split(most)))
                continue
            self._chunks_left = max(0, self._chunks_left - 1)
            try:
                result = work(part) if count > 1 else None
            except Exception as error:
                result = None
                if _is_out_of_memory(error):
                    self._lower(count, size)
                    waiting.append(part)  # It waits until the error has let go of its tensors.
                    continue
            yield part, result

    def _lower(self, count: int, size: int) -> None:
        half = (count + 1) // 2
        self._room, self._chunks_left = half * size, _CHUNKS_BEFORE_RETRY
        warnings.warn(
            f"{count} tasks at once ran out of memory, so at most {half} run at once for a while. "
            "Set a chunk_size that fits to spare the failed attempts.",
            stacklevel=2,
        )


def _is_out_of_memory(error: Exception) -> bool:
    # MPS, cuBLAS and the CPU's allocator raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def _total_memory(device: torch.device) -> int:
    """Not the free memory: chunks, and so rounding and dropout masks, must repeat between runs."""
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "get_device_properties"):
        return backend.get_device_properties(device).total_memory
    if hasattr(backend, "recommended_max_memory"):
        return backend.recommended_max_memory()
    return _UNREPORTED_MEMORY
