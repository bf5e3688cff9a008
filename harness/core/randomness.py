"""Random streams that derive from (seed, purpose, round, client) and share nothing."""

import hashlib
import random
import secrets
from collections.abc import Callable, Iterator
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
def borrowed_torch_generator(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's own generator inside the block, and hand it back as it was.

    Weight initialisation and dropout take no generator argument, so there is no other way.
    """
    states = _states(device)
    try:
        torch.default_generator.manual_seed(seed)
        if len(states) > 1:
            seeded = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(seeded, device)
        yield
    finally:
        torch.set_rng_state(states[0])
        if len(states) > 1:
            torch.get_device_module(device).set_rng_state(states[1], device)


def draws_random_numbers(work: Callable[[], object], device: torch.device) -> bool:
    """Runs `work`, and tells whether it drew from torch's own generator. That stays as it was."""
    with borrowed_torch_generator(0, device):
        before = _states(device)
        work()
        return not all(map(torch.equal, _states(device), before))


def _states(device: torch.device | None) -> list[torch.Tensor]:
    """Of the CPU's generator and, if it has its own, of the device's."""
    if device is None or device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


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
