"""Images whose targets are real numbers or sets of labels."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from harness import FederationConfig, ImageData, InputError
from harness.federation.federation import Federation

IMAGES = torch.rand(200, 1, 4, 4, generator=torch.Generator().manual_seed(0))
TARGETS = {
    "regression": lambda images: 100 * images[:, 0, 0, 0] - 50,
    "multilabel": lambda images: (images[:, 0, 0, :2] > 0.5).float(),
}


def federation_on(dataset, task, **settings):
    return Federation(FederationConfig(dataset=dataset, task=task, model="mlp", **settings))


@pytest.mark.parametrize("task", TARGETS)
def test_targets_stay_with_their_images(tmp_path, task):
    targets = TARGETS[task](IMAGES)
    np.savez(tmp_path / "a.npz", x=IMAGES, y=targets)
    sources = tmp_path / "a.npz", TensorDataset(IMAGES, targets)
    for data in (
        *(federation_on(s, task).data for s in sources),
        ImageData.split(IMAGES, targets, ()),
    ):
        assert (len(data.train), len(data.test)) == (160, 40)
        for part in (data.train, data.test):
            assert torch.equal(part.labels, TARGETS[task](part.images))
    with pytest.raises(InputError, match=task):
        federation_on(sources[0], "classification")


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize(
    "partition", [{"name": "dirichlet", "alpha": 0.01}, {"name": "shards", "per_client": 1}]
)
def test_clients_differ_in_their_targets(task, partition):
    dataset = TensorDataset(IMAGES, TARGETS[task](IMAGES))

    def spread(partition):
        federation = federation_on(dataset, task, partition=partition, clients=20)
        targets = federation.data.row_labels.numpy()
        return sum(len(rows) * targets[rows].var(0).sum() for rows in federation.shards)

    assert spread(partition) < 0.5 * spread("iid")


def test_targets_that_cannot_be_used_are_refused():
    with pytest.raises(InputError, match="groups rows by their target"):
        federation_on(TensorDataset(IMAGES, IMAGES[:, 0, 0]), "regression", partition="shards")
    with pytest.raises(InputError, match="Example 0 has a target that is NaN"):
        federation_on(TensorDataset(IMAGES, torch.full((200,), torch.nan)), "regression")
