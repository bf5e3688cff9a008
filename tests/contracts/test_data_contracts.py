"""The contracts of datasets and partitions, on built-in members and on broken ones."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from harness import DATASETS, PARTITIONS, Dataset, ImageData, Partition
from harness.contracts import check_dataset, check_partition

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"site": ["a", "b", "c"] * 20, "dose": RNG.random(60), "label": [0, 1] * 30})
IMAGES, LABELS = torch.tensor(RNG.random((20, 1, 4, 4)), dtype=torch.float32), torch.arange(20) % 2


@pytest.fixture
def folder(tmp_path):
    for site, label, index in np.ndindex(2, 2, 5):
        (tmp_path / f"s{site}" / f"c{label}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(tmp_path / f"s{site}" / f"c{label}" / f"{index}.png")
    return tmp_path


@pytest.mark.parametrize("name", list(PARTITIONS))
def test_built_in_partitions(name, folder):
    settings, dataset = {
        "column": ({"column": "site"}, TABLE),
        "folder": ({}, folder),
        "rows": ({"rows": [[3, 1], [2]]}, "digits"),
        "metis": ({}, "generated-graph"),
        "neighbourhood": ({}, "generated-graph"),
    }.get(name, ({}, "digits"))
    check_partition(
        PARTITIONS.build(name, **settings), dataset, may_overlap=name == "neighbourhood"
    )


def test_built_in_datasets_that_need_no_download(folder):
    np.savez(folder / "a.npz", x=IMAGES, y=LABELS)
    for source in ("digits", "generated-graph", TABLE, folder / "s0", folder / "a.npz"):
        check_dataset(DATASETS.resolve(source))
    check_dataset(DATASETS.build(TABLE, target="dose"), "regression")
    check_dataset(DATASETS.resolve(TensorDataset(IMAGES, IMAGES[:, 0, 0])), "regression")


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        (lambda data: np.array_split(torch.randperm(50).numpy(), 5), "must come from rng"),
        (lambda data: [[0]] * 5, "two clients"),
        (lambda data: [[0], [1], [2], [3], []], "must get a row"),
        (lambda data: [[10**6]] * 5, "valid rows"),
        (lambda data: [[int(data.row_labels.zero_().sum()) + c] for c in range(5)], "as it is"),
    ],
)
def test_broken_partitions(shares, message):
    class Broken(Partition):
        def split(self, data, clients, rng):
            return shares(data)

    with pytest.raises(AssertionError, match=message):
        check_partition(Broken())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (lambda: (torch.rand(20, 1, 4, 4), LABELS), "same data each time"),
        (lambda: (IMAGES, LABELS + 1), "has a name"),
        (lambda: (IMAGES / 0, LABELS), "must be finite"),
    ],
)
def test_broken_datasets(arrays, message):
    class Broken(Dataset):
        def load(self, root):
            return ImageData.split(*arrays(), ["a", "b"])

    with pytest.raises(AssertionError, match=message):
        check_dataset(Broken())
