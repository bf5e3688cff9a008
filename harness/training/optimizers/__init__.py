"""The optimizer factory: a real optimizer for the client, and its differentiable twin."""

from .factory import OptimizerConfig, build_optimizer, build_twin
from .kinds import OPTIMIZERS

__all__ = ["OPTIMIZERS", "OptimizerConfig", "build_optimizer", "build_twin"]
