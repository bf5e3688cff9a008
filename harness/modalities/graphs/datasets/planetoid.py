"""The citation graphs Cora, CiteSeer and PubMed, with the standard split."""

from pathlib import Path
from typing import ClassVar

from ....core.errors import InputError
from ....data.dataset import DATASETS
from ....data.downloads import download_or_explain
from ....tasks.task import IGNORED
from .source import GraphDataset, RawGraph

_SOURCE = "https://github.com/kimiyoung/planetoid/tree/master/data"
_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")


class _Planetoid(GraphDataset):
    title: ClassVar[str]

    def read(self, root: Path) -> RawGraph:
        # Not the dataset class, which writes a processed copy beside the raw files.
        from torch_geometric.io import read_planetoid_data

        folder = self._raw_folder(root)
        try:
            data = read_planetoid_data(str(folder), self.title)
        except Exception as error:  # A damaged pickle fails in almost any way.
            raise InputError(
                f"The files of {self.title} in {folder} cannot be read ({error!r}). "
                f"Replace them with those from {_SOURCE}."
            ) from None
        splits = {"train": data.train_mask, "validation": data.val_mask, "test": data.test_mask}
        # CiteSeer has nodes with no record, which PyG fills with zeros and puts into class 0.
        recorded = data.x.any(1) | data.train_mask | data.val_mask | data.test_mask
        return RawGraph(
            features=data.x.numpy(),
            edges=data.edge_index.numpy(),
            labels=data.y.where(recorded, IGNORED).numpy(),
            class_names=[str(label) for label in range(int(data.y.max()) + 1)],
            splits={name: mask.numpy() for name, mask in splits.items()},
            credit=f"{self.title}: Sen et al., 2008, as split by Yang, Cohen and Salakhutdinov, "
            "2016.",
        )

    def _raw_folder(self, root: Path) -> Path:
        files = [f"ind.{self.title.lower()}.{part}" for part in _PARTS]
        homes = [root / self.title, root / self.title.lower(), root / "Planetoid" / self.title]
        for folder in (place for home in homes for place in (home / "raw", home)):
            if all((folder / file).is_file() for file in files):
                return folder
        folder = root / self.title / "raw"
        download_or_explain(self.title, lambda: self._download(root), files, _SOURCE, folder)
        return folder

    def _download(self, root: Path) -> None:
        from torch_geometric.datasets import Planetoid

        try:
            Planetoid(str(root), self.title)
        except Exception as error:  # Its HTTP client's errors share no base class with OSError.
            raise OSError(f"{type(error).__name__}: {error}") from error


@DATASETS.register("cora")
class Cora(_Planetoid):
    """2,708 papers with 1,433 words, in 7 classes.

    It reads Planetoid's eight `ind.*` files from `Cora/raw` in the data folder, which may be
    read-only, and downloads them if they are missing. They are pickles, so use only copies that you
    trust. `GraphDataset` describes the settings, and how a graph is federated.
    """

    title: ClassVar[str] = "Cora"
    has_binary_words: ClassVar[bool] = True


@DATASETS.register("citeseer")
class CiteSeer(_Planetoid):
    """3,327 papers with 3,703 words, in 6 classes.

    It is read as `cora` is, from `CiteSeer/raw`.
    """

    title: ClassVar[str] = "CiteSeer"
    has_binary_words: ClassVar[bool] = True


@DATASETS.register("pubmed")
class PubMed(_Planetoid):
    """19,717 papers with 500 weighted words, in 3 classes.

    It is read as `cora` is, from `PubMed/raw`.
    """

    title: ClassVar[str] = "PubMed"
