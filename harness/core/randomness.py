"""Random streams that derive from (seed, purpose, round, client) and share nothing."""

import hashlib
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Where the Mersenne Twister's words lie in the state of torch's CPU generator.
_TWISTER_START, _TWISTER_WORDS = 3, 624


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    key = ":".join(map(str, (seed, purpose, *indices)))
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1


def torch_stream(seed: int, purpose: str, *indices: int) -> torch.Generator:
    """torch keeps 32 bits of a seed, few enough to try them all. So a seed too long to have been
    typed, such as `secret_seed`'s, fills the generator's whole state instead."""
    generator = torch.Generator().manual_seed(derive_seed(seed, purpose, *indices))
    if seed < 2**64:
        return generator
    key = ":".join(map(str, (seed, purpose, *indices))).encode()
    words = np.frombuffer(hashlib.shake_256(key).digest(4 * _TWISTER_WORDS), "<u4")
    state = generator.get_state()
    state.numpy().view(np.uint64)[_TWISTER_START : _TWISTER_START + _TWISTER_WORDS] = words
    return generator.set_state(state)


def secret_seed() -> int:
    return secrets.randbits(256) | 2**256


def secret_stream() -> torch.Generator:
    return torch_stream(secret_seed(), "secret")


def numpy_stream(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *indices))


@contextmanager
def borrowed_torch_generator(
    seed: int, device: torch.device | None = None
) -> Iterator[list[torch.Generator]]:
    """Seed torch's own generator inside the block, and hand it back as it was.

    Weight initialisation and dropout take no generator argument, so there is no other way.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def borrowed_global_generators(seed: int) -> Iterator[None]:
    """The same for Python's and NumPy's too, which Flower's strategies draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        with borrowed_torch_generator(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
