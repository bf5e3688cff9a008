"""Differentiate through weights and through training steps. Needs torch alone."""

from . import optim
from .algorithms import (
    ANIL,
    MAML,
    ImplicitMAML,
    MAMLPlusPlus,
    MetaLearner,
    MetaSGD,
    ProtoMAML,
    Reptile,
)
from .finite_differences import check
from .forward import functional_forward
from .loop import adapt
from .monkey import MetaMonkey
from .params import Params
from .rules import LossGradient, MAMLGradient

__all__ = [
    "ANIL",
    "MAML",
    "ImplicitMAML",
    "LossGradient",
    "MAMLGradient",
    "MAMLPlusPlus",
    "MetaLearner",
    "MetaMonkey",
    "MetaSGD",
    "Params",
    "ProtoMAML",
    "Reptile",
    "adapt",
    "check",
    "functional_forward",
    "optim",
]
