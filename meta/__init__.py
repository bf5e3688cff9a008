"""Differentiate through weights and through training steps. Needs torch alone.

The package has three levels, each built on the one before. `functional_forward` calls a model on
weights that you supply. `adapt` takes training steps with it, which can be differentiated. The
subclasses of `MetaLearner` are complete meta-learning algorithms.

All imports within the package are relative, so its folder can be copied into another repository.
"""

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
