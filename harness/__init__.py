"""Run a federation, and expose what its server received.

Names load on first use, so that a compressor does not wait for Flower or PyG to import.
"""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

if TYPE_CHECKING:
    from .aggregation.aggregator import Aggregator as Aggregator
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
    from .data.dataset import DATASETS as DATASETS
    from .data.dataset import Dataset as Dataset
    from .data.dataset import ImageData as ImageData
    from .data.partitions import PARTITIONS as PARTITIONS
    from .data.partitions import Partition as Partition
    from .distortion import Distortion as Distortion
    from .engines.cohort import Cohort as Cohort
    from .engines.simulation import COHORTS as COHORTS
    from .errors import InputError as InputError
    from .errors import RunError as RunError
    from .federation.config import FederationConfig as FederationConfig
    from .federation.strategies import AGGREGATORS as AGGREGATORS
    from .federation.strategies import ALGORITHMS as ALGORITHMS
    from .flower.mod import channel_mod as channel_mod
    from .flower.wrapper import ChannelStrategy as ChannelStrategy
    from .graphs.classifier import GATClassifier as GATClassifier
    from .graphs.clusters import ClusterBatches as ClusterBatches
    from .graphs.gat import GAT as GAT
    from .graphs.transductive import OnGraph as OnGraph
    from .inputs import GraphInput as GraphInput
    from .inputs import ImageInput as ImageInput
    from .models.architecture import MODELS as MODELS
    from .models.architecture import Architecture as Architecture
    from .observation import Observation as Observation
    from .privacy.events import Clipping as Clipping
    from .privacy.events import GaussianNoising as GaussianNoising
    from .privacy.events import PostProcessing as PostProcessing
    from .tasks.task import TASKS as TASKS
    from .tasks.task import Task as Task
    from .training.examples import ImageExamples as ImageExamples
    from .training.graph_examples import GraphExamples as GraphExamples
    from .training.local import LocalTraining as LocalTraining
    from .training.optimizers import OptimizerConfig as OptimizerConfig
    from .training.optimizers import build_optimizer as build_optimizer
    from .training.simple import SimpleOptimizer as SimpleOptimizer

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "aggregation.aggregator": ["Aggregator"],
        "federation.strategies": ["AGGREGATORS", "ALGORITHMS"],
        "algorithms.algorithm": ["ClientAlgorithm", "ClientResult"],
        "engines.cohort": ["Cohort"],
        "engines.simulation": ["COHORTS"],
        "distortion": ["Distortion"],
        "privacy.events": ["Clipping", "GaussianNoising", "PostProcessing"],
        "tasks.task": ["TASKS", "Task"],
        "data.partitions": ["PARTITIONS", "Partition"],
        "channel.channel": ["Channel"],
        "channel.compressor": ["COMPRESSORS", "Compressor", "build_compressor"],
        "channel.payload": ["PayloadError", "save_payload"],
        "channel.defences": ["DEFENCES", "Defence"],
        "data.dataset": ["DATASETS", "Dataset", "ImageData"],
        "errors": ["InputError", "RunError"],
        "federation.config": ["FederationConfig"],
        "flower.mod": ["channel_mod"],
        "flower.wrapper": ["ChannelStrategy"],
        "graphs.classifier": ["GATClassifier"],
        "graphs.clusters": ["ClusterBatches"],
        "graphs.gat": ["GAT"],
        "graphs.transductive": ["OnGraph"],
        "inputs": ["GraphInput", "ImageInput"],
        "models.architecture": ["MODELS", "Architecture"],
        "observation": ["Observation"],
        "training.examples": ["ImageExamples"],
        "training.graph_examples": ["GraphExamples"],
        "training.local": ["LocalTraining"],
        "training.optimizers": ["OptimizerConfig", "build_optimizer"],
        "training.simple": ["SimpleOptimizer"],
    },
)
