"""A damaged Observation raises InputError, and nothing else."""

import copy
import random
from pathlib import Path

import pytest
import torch

from harness import InputError, Observation
from harness.core.storage import load_tensors, save_tensors

SAMPLE = Path(__file__).parents[2] / "fixtures" / "format-1" / "observation.safetensors"
ODD = [None, True, -1, 0, 10**12, 1e308, "", "x", "a.py:f", [], [10**9] * 3, {}, {"name": "file"}]


def is_refused(path):
    try:
        Observation.load(path)
    except InputError:
        return True
    return False


def places(tree, path=()):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield *path, key
        if isinstance(value, dict | list):
            yield from places(value, (*path, key))


def test_cut_or_flipped_bytes(tmp_path):
    data, rng, file = SAMPLE.read_bytes(), random.Random(0), tmp_path / "o"
    for length in rng.sample(range(len(data)), 30):
        file.write_bytes(data[:length])
        assert is_refused(file)
    outcomes = []
    for at in rng.sample(range(len(data)), 200):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        outcomes.append(is_refused(file))
    # The weights have a fingerprint and the payload a checksum. A flip in a setting can be valid.
    assert sum(outcomes) > 190


def test_any_value_anywhere_in_the_header(tmp_path):
    tensors, header = load_tensors(SAMPLE, "observation")
    outcomes = []
    for *parents, last in places(header):
        for value in ODD:
            table = damaged = copy.deepcopy(header)
            for key in parents:
                table = table[key]
            table[last] = value
            save_tensors(tmp_path / "o", "observation", tensors, damaged)
            outcomes.append(is_refused(tmp_path / "o"))
    assert sum(outcomes) > len(outcomes) / 2


@pytest.mark.parametrize("other", [None, torch.zeros(0), torch.zeros(3, 3).bool(), torch.tensor(7)])
def test_a_missing_or_foreign_tensor(other, tmp_path):
    tensors, header = load_tensors(SAMPLE, "observation")
    for name in tensors:
        damaged = {key: t for key, t in (tensors | {name: other}).items() if t is not None}
        save_tensors(tmp_path / "o", "observation", damaged, header)
        assert is_refused(tmp_path / "o"), name
