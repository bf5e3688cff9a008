"""Run a federation, and expose what its server received.

Names load on first use, so that a compressor does not wait for Flower or PyG to import.
"""

import warnings
from typing import TYPE_CHECKING

from .core.lazy import lazy_exports

if TYPE_CHECKING:
    from .aggregation.aggregator import AGGREGATORS as AGGREGATORS
    from .aggregation.aggregator import Aggregator as Aggregator
    from .algorithms.algorithm import ALGORITHMS as ALGORITHMS
    from .algorithms.algorithm import ClientAlgorithm as ClientAlgorithm
    from .algorithms.algorithm import ClientResult as ClientResult
    from .channel.channel import Channel as Channel
    from .channel.compressor import COMPRESSORS as COMPRESSORS
    from .channel.compressor import Compressor as Compressor
    from .channel.compressor import build_compressor as build_compressor
    from .channel.defences import DEFENCES as DEFENCES
    from .channel.defences import Defence as Defence
    from .channel.payload import PayloadError as PayloadError
    from .channel.payload import save_payload as save_payload
    from .core.errors import InputError as InputError
    from .core.errors import RunError as RunError
    from .crafted import craft as craft
    from .data.dataset import DATASETS as DATASETS
    from .data.dataset import Dataset as Dataset
    from .data.dataset import LoadedData as LoadedData
    from .data.partitions import PARTITIONS as PARTITIONS
    from .data.partitions import Partition as Partition
    from .engines.cohort import COHORTS as COHORTS
    from .engines.cohort import Cohort as Cohort
    from .federation.config import FederationConfig as FederationConfig
    from .flower.mod import channel_mod as channel_mod
    from .flower.wrapper import ChannelStrategy as ChannelStrategy
    from .modalities.graphs.classifier.classifier import GATClassifier as GATClassifier
    from .modalities.graphs.classifier.transductive import OnGraph as OnGraph
    from .modalities.graphs.clusters import ClusterBatches as ClusterBatches
    from .modalities.graphs.examples import GraphExamples as GraphExamples
    from .modalities.graphs.gat import GAT as GAT
    from .modalities.graphs.inputs import GraphInput as GraphInput
    from .modalities.images.data import ImageData as ImageData
    from .modalities.images.examples import ImageExamples as ImageExamples
    from .modalities.images.inputs import ImageInput as ImageInput
    from .modalities.tables.examples import TableExamples as TableExamples
    from .modalities.tables.inputs import TableInput as TableInput
    from .modalities.text.examples import TextExamples as TextExamples
    from .modalities.text.inputs import TextInput as TextInput
    from .models.architecture import MODELS as MODELS
    from .models.architecture import Architecture as Architecture
    from .models.penalties import add_penalty as add_penalty
    from .observation import Observation as Observation
    from .privacy.check import check_epsilon as check_epsilon
    from .privacy.distortion import Distortion as Distortion
    from .privacy.events import Clipping as Clipping
    from .privacy.events import GaussianNoising as GaussianNoising
    from .privacy.events import PostProcessing as PostProcessing
    from .tasks.task import TASKS as TASKS
    from .tasks.task import Task as Task
    from .training.local import LocalTraining as LocalTraining
    from .training.optimizers import OptimizerConfig as OptimizerConfig
    from .training.optimizers import build_optimizer as build_optimizer
    from .training.optimizers.simple import SimpleOptimizer as SimpleOptimizer

# PyG sets this off as it is imported, and a user can do nothing about it.
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is (deprecated|not supported)")

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "aggregation.aggregator": ["AGGREGATORS", "Aggregator"],
        "algorithms.algorithm": ["ALGORITHMS", "ClientAlgorithm", "ClientResult"],
        "channel.channel": ["Channel"],
        "channel.compressor": ["COMPRESSORS", "Compressor", "build_compressor"],
        "channel.defences": ["DEFENCES", "Defence"],
        "channel.payload": ["PayloadError", "save_payload"],
        "core.errors": ["InputError", "RunError"],
        "crafted": ["craft"],
        "data.dataset": ["DATASETS", "Dataset", "LoadedData"],
        "data.partitions": ["PARTITIONS", "Partition"],
        "engines.cohort": ["COHORTS", "Cohort"],
        "federation.config": ["FederationConfig"],
        "flower.mod": ["channel_mod"],
        "flower.wrapper": ["ChannelStrategy"],
        "modalities.graphs.classifier.classifier": ["GATClassifier"],
        "modalities.graphs.classifier.transductive": ["OnGraph"],
        "modalities.graphs.clusters": ["ClusterBatches"],
        "modalities.graphs.examples": ["GraphExamples"],
        "modalities.graphs.gat": ["GAT"],
        "modalities.graphs.inputs": ["GraphInput"],
        "modalities.images.data": ["ImageData"],
        "modalities.images.examples": ["ImageExamples"],
        "modalities.images.inputs": ["ImageInput"],
        "modalities.tables.examples": ["TableExamples"],
        "modalities.tables.inputs": ["TableInput"],
        "modalities.text.examples": ["TextExamples"],
        "modalities.text.inputs": ["TextInput"],
        "models.architecture": ["Architecture", "MODELS"],
        "models.penalties": ["add_penalty"],
        "observation": ["Observation"],
        "privacy.check": ["check_epsilon"],
        "privacy.distortion": ["Distortion"],
        "privacy.events": ["Clipping", "GaussianNoising", "PostProcessing"],
        "tasks.task": ["TASKS", "Task"],
        "training.local": ["LocalTraining"],
        "training.optimizers": ["OptimizerConfig", "build_optimizer"],
        "training.optimizers.simple": ["SimpleOptimizer"],
    },
)
