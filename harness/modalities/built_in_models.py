"""Importing this registers each modality's inputs and models, as their registries do."""

# ruff: noqa: F401
from ..models import custom, perceptron
from ..pretrained import architecture as pretrained
from .graphs import architecture
from .graphs.graph_level import architecture as graph_level
from .images.models import convolutional, lenet, resnet, transformer, vision
from .tables import inputs
