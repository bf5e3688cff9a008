"""Optimizers whose steps can be differentiated: frozen settings, a pure `init` and `step`.

Each follows the `torch.optim` class of its name (Adafactor follows transformers'), and is written
without in-place operations, so gradients flow to the weights, the gradients and every setting
that is a tensor. `Grouped` and `Scheduled` make new optimizers out of these.
"""

from .adagrad import Adadelta, Adafactor, Adagrad, RMSprop
from .adam import Adam, Adamax, AdamW, NAdam
from .composite import Grouped, Scheduled
from .conversion import from_torch
from .optimizer import HALF_PRECISION as HALF_PRECISION
from .optimizer import Optimizer
from .optimizer import Slots as Slots
from .optimizer import State as State
from .settings import Scalar as Scalar
from .sgd import ASGD, SGD

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Grouped",
    "NAdam",
    "Optimizer",
    "RMSprop",
    "Scheduled",
    "from_torch",
]
