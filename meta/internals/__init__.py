"""Every use that `meta` makes of a private part of torch.

Each name is looked up with `find`, so a torch that lacks it still imports. Where a change in its
behaviour could go unseen, a `trial` tests it before its first use. What is missing or fails gives
way to a public path, or raises `unsupported`.
"""

from . import pytree
from .lookup import find, trial, unsupported
from .modules import BatchNorm, DropoutBase, NormBase, buffers_of, children_of, parameters_of
from .tensors import base_of, version_of
from .transforms import transforms_active, unwrapped

__all__ = [
    "BatchNorm",
    "DropoutBase",
    "NormBase",
    "base_of",
    "buffers_of",
    "children_of",
    "find",
    "parameters_of",
    "pytree",
    "transforms_active",
    "trial",
    "unsupported",
    "unwrapped",
    "version_of",
]
