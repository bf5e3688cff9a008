import zipfile

import numpy as np
import pytest

from harness import InputError
from harness.data.dataset import DATASETS

IMAGES = {"x": np.zeros((10, 4, 4)), "y": np.arange(10) % 2}
GRAPH = IMAGES | {"x": np.eye(10), "edges": [[0, 1]]}


def load(folder, arrays):
    np.savez_compressed(folder / "data.npz", **arrays)
    return DATASETS.build(folder / "data.npz").load(folder)


@pytest.mark.parametrize("arrays", [IMAGES, GRAPH], ids=["images", "graph"])
def test_both_readers_refuse_alike(tmp_path, arrays, monkeypatch):
    with pytest.raises(InputError, match=r"data\.npz: The array 'y' .* could run code"):
        load(tmp_path, arrays | {"y": arrays["y"].astype(object)})
    with pytest.raises(InputError, match=r"unclear which|mean the same"):
        load(tmp_path, arrays | {"X": arrays["x"]})
    np.savez(tmp_path / "odd.npz", **{key: arrays[key] for key in arrays.keys() - {"y"}})
    with zipfile.ZipFile(tmp_path / "odd.npz", "a") as archive:
        archive.writestr("y.npy", "0,1")
    with pytest.raises(InputError, match="'y' cannot be read"):
        DATASETS.build(tmp_path / "odd.npz").load(tmp_path)
    monkeypatch.setattr("harness.data.archives.MAX_SET_BYTES", 500)
    with pytest.raises(InputError, match="unpacks to more"):
        load(tmp_path, arrays)


def test_labels_in_latin_1_stay_apart(tmp_path):
    graph = load(tmp_path, GRAPH | {"y": np.array([b"p\xe2te", b"p\xeate"] * 5)})
    assert graph.labels.tolist() == [0, 1] * 5


def test_a_mask_under_the_name_of_indices_is_a_mask(tmp_path):
    graph = load(tmp_path, GRAPH | {"test_idx": (np.arange(10) > 6).astype(int)})
    assert graph.test.nonzero().flatten().tolist() == [7, 8, 9]
