"""The MAML family. Every algorithm has the interface of `MetaLearner`."""

from .anil import ANIL
from .implicit import ImplicitMAML
from .learner import MetaLearner
from .maml import MAML
from .maml_plus_plus import MAMLPlusPlus
from .meta_sgd import MetaSGD
from .proto_maml import ProtoMAML
from .reptile import Reptile

__all__ = [
    "ANIL",
    "MAML",
    "ImplicitMAML",
    "MAMLPlusPlus",
    "MetaLearner",
    "MetaSGD",
    "ProtoMAML",
    "Reptile",
]
