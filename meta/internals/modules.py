"""Where a module keeps its members, and the base classes that torch's layers share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .lookup import find, unsupported


def _shared_base(*layers: type) -> Any:
    """What `isinstance` needs to know these layers, and other libraries' layers of their kind."""
    base = next(each for each in layers[0].__mro__ if all(issubclass(x, each) for x in layers))
    return layers if base is nn.Module else base


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
    from torch.nn.modules.dropout import _DropoutNd

    BatchNorm = _BatchNorm
    NormBase = _NormBase
    DropoutBase = _DropoutNd
else:
    _BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    _INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    _DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
    BatchNorm = _shared_base(*_BATCH_NORMS)
    NormBase = _shared_base(*_BATCH_NORMS, *_INSTANCE_NORMS)
    DropoutBase = _shared_base(*_DROPOUTS, nn.AlphaDropout, nn.FeatureAlphaDropout)


def _registry_of(member: Any, register: str) -> str:
    """The attribute in which a module keeps such a member, found by trying, or else ""."""
    module = nn.Module()
    getattr(module, register)("member", member)
    for key, value in vars(module).items():
        if isinstance(value, dict) and value.get("member") is member:
            vars(module)[key] = {"member": None}
            return key if module.member is None else ""
    return ""


_EMPTY = torch.empty(0, device="cpu")
PARAMETERS = _registry_of(nn.Parameter(_EMPTY, requires_grad=False), "register_parameter")
BUFFERS = _registry_of(_EMPTY, "register_buffer")
CHILDREN = _registry_of(nn.Module(), "add_module")
HOOK_TABLES: dict[str, Any] = {
    key: type(value)
    for key, value in vars(nn.Module()).items()
    if isinstance(value, dict | set) and key not in (PARAMETERS, BUFFERS, CHILDREN)
}
"""The types of the other containers that every module has, by attribute."""

# If one of these names changes, the copy runs compiled code, and torch refuses a second derivative.
COMPILED_CALL = "_compiled_call_impl"
COMPILED_WRAPPER_MARK = "dynamo_ctx"
UNCOMPILED_MODULE = "_orig_mod"
UNCOMPILED_FUNCTION = "_torchdynamo_orig_callable"

SPECTRAL_NORM = find("torch.nn.utils.parametrizations._SpectralNorm")
SPECTRAL_VECTORS = "_u", "_v"


may_have_global_hooks: Callable[[], Any] = find("torch.nn.modules.module._has_any_global_hook") or (
    lambda: True
)


_HAS_CACHE_FLAG = find("torch.nn.utils.parametrize._cache_enabled") is not None


def is_caching_parametrizations() -> bool:
    """Whether `parametrize.cached()` is entered."""
    if _HAS_CACHE_FLAG:
        return bool(parametrize._cache_enabled)
    witness = nn.Module()
    witness.register_buffer("value", torch.zeros(1, 1, device="cpu"))
    parametrize.register_parametrization(witness, "value", nn.Flatten(0), unsafe=True)
    return witness.value is witness.value


def require_registries() -> None:
    if not (PARAMETERS and BUFFERS and CHILDREN):
        raise unsupported("Substituting weights", "the dicts in which nn.Module keeps its members")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own live table of parameters, where an absent one is None."""
    require_registries()
    return module.__dict__[PARAMETERS]


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    require_registries()
    return module.__dict__[BUFFERS]


def children_of(module: nn.Module) -> dict[str, Any]:
    require_registries()
    return module.__dict__[CHILDREN]
