"""Every use that `meta` makes of a private part of torch.

Each name is looked up with `find`, so a torch that lacks it still imports. Where a change in its
behaviour could go unseen, a `trial` tests it before its first use. What is missing or fails gives
way to a public path, or raises `unsupported`.

The error is a `RuntimeError` which says that torch "lacks or has changed" the part. This is what
happens without each one:

- The backward kernels of convolution and BatchNorm, which are tried on each device: torch's own
  convolution runs, and BatchNorm in elementary operations.
- Entering and leaving `vmap` directly: `torch.vmap` runs, with its own rules.
- The reference attention kernel: `sdpa_kernel` chooses it, which for that moment holds for every
  thread.
- Knowing which gradients a backward pass needs: all are computed.
- A tensor's count of writes: stacked tasks keep the standard memory layout.
- `pytree`: only dicts, lists and tuples count as containers.
- The levels of `torch.func`: `buffers=` that are updated in place under a transform are an error.
- A checkpoint's record, the kernel of `weight_norm`, the class of `spectral_norm`, or a custom
  Function's node: a model that uses it is an error.
- The dicts in which `nn.Module` keeps its members: every call is an error.

`tests/meta_tests/test_internals.py` takes each part away in turn, and compares meta-gradients with
central differences. It also fails if your version of torch gets a slower path.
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
