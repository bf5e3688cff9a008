"""Importing this registers each modality's datasets and partitions, as their registries do."""

# ruff: noqa: F401
from ..data import natural_partitions
from .graphs import partitions
from .graphs.datasets import csv_files, generated, graph_sets, planetoid
from .graphs.datasets import npz as graph_npz
from .images.datasets import bundled, cifar, folders, mnist, npz, objects, omniglot
from .tables import dataset
from .text import dataset as text_dataset
