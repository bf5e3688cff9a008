"""Check an optimizer's settings, and build it or its twin for a model."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from pydantic import field_validator, model_validator
from torch import nn

from meta import optim

from ...core.errors import InputError
from ...core.registry import SettingError
from .kinds import OPTIMIZERS
from .precision import MasterWeights
from .settings import OptimizerSettings


class OptimizerConfig(OptimizerSettings):
    """An optimizer's name and settings, for `build_optimizer` or a client's `training`.

    A setting that the named optimizer cannot honour is refused, as is a negative or NaN rate.

    Args:
        optimizer: A name, in any letter case. `simple` is `SimpleOptimizer`. `sgd`, `adam`,
            `adagrad`, `rmsprop` and `adamw` (also `adamw_torch` and `adamw_torch_fused`) are
            torch's. `adamw_8bit`, `paged_adamw_8bit`, `paged_adamw` and `paged_adamw_32bit` are
            bitsandbytes', and `adafactor` is transformers'. Those two libraries come with the extra
            `optim`.
        learning_rate: By default it is 0.1 for `simple` and `sgd`, 0.01 for `adagrad`, and 0.001
            for the others.
        weight_decay: For all but `simple`. It is 0 by default, for AdamW too. It is added to the
            gradient in `sgd`, `adam`, `adagrad` and `rmsprop`, and shrinks the weights directly in
            the AdamW family and `adafactor`.
        adam_beta1: For Adam and the AdamW family. By default it is 0.9.
        adam_beta2: Likewise, by default 0.999.
        adam_epsilon: Likewise, by default 1e-8.
        sgd_momentum: For `sgd`.
    """

    @model_validator(mode="before")
    @classmethod
    def _default_rate_by_kind(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping) or settings.get("learning_rate") is not None:
            return settings
        name = str(settings.get("optimizer", cls.model_fields["optimizer"].default))
        if name not in OPTIMIZERS:
            return settings
        return {**settings, "learning_rate": OPTIMIZERS[name].default_rate}

    @field_validator("optimizer")
    @classmethod
    def _known(cls, name: str) -> str:
        return OPTIMIZERS.spelling(name)

    @model_validator(mode="after")
    def _honoured(self) -> Self:
        usable = ("optimizer", "learning_rate", *OPTIMIZERS[self.optimizer].honours)
        for key, value in self:
            if key not in usable and value != type(self).model_fields[key].default:
                raise SettingError(key, f"the optimizer {self.optimizer!r} cannot honour this.")
        return self


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """The optimizer that `config` names, over the parameters of `model` that are not frozen.

    The result is an ordinary `torch.optim.Optimizer`. These hold for every name:

    - Biases get no weight decay, and nor do the parameters of a module with "Norm" in the name of
      its class or of a base class.
    - Sparse gradients work. `simple`, and `sgd` without decay, use them as they are, and the others
      make them dense before the step.
    - Weights of float16 or bfloat16 are stepped in float32 and then rounded. The result keeps a
      float32 copy of each, so that small steps add up, and the named optimizer is its `inner`.
    - A complex weight steps as two real ones, as in torch. `adafactor` and bitsandbytes' optimizers
      refuse it.

    torch's Adam and AdamW use fused kernels when all parameters are real, contiguous or
    channels-last, and on a CPU, CUDA, MPS or XPU device. So move the model first.

    bitsandbytes also steps on the CPU, where paging does nothing and it warns of that. If the
    package `kernels` is installed, importing bitsandbytes can ask the Hugging Face hub for a kernel
    that no optimizer uses. `kernels` is hidden during that import, so training contacts no host. If
    you want that kernel, import bitsandbytes yourself first.

    Each optimizer has a differentiable counterpart in `meta.optim`, its *twin*, with which an
    attack replays a client's steps. A twin needs no extra. It takes the same steps up to rounding,
    except that an 8-bit optimizer rounds the moments of tensors with 4,096 elements or more, and
    its twin does not.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = build_optimizer(model, OptimizerConfig(optimizer="SGD", learning_rate=0.1))
    """
    by_decay: dict[float, list[nn.Parameter]] = {}
    for _, parameter, decay in _trainable(model, config):
        by_decay.setdefault(decay, []).append(parameter)
    groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
    build = partial(OPTIMIZERS.build(config.optimizer).real, config=config)
    if any(weight.dtype in optim.HALF_PRECISION for group in by_decay.values() for weight in group):
        return MasterWeights(groups, build)
    return build(groups)


def build_twin(model: nn.Module, config: OptimizerConfig) -> optim.Optimizer:
    """The differentiable optimizer that takes the same steps as `build_optimizer`'s."""
    decays = {name: decay for name, _, decay in _trainable(model, config)}
    return OPTIMIZERS.build(config.optimizer).twin(decays, config)


def _trainable(model: nn.Module, config: OptimizerConfig) -> list[tuple[str, nn.Parameter, float]]:
    """Each parameter that is not frozen, between its name and its weight decay."""
    exempt = set()
    for module in model.modules() if config.weight_decay else ():
        # By name, since libraries' own norm layers share no base class with torch's.
        is_norm = any("Norm" in cls.__name__ for cls in type(module).__mro__)
        for name, parameter in module.named_parameters(recurse=False):
            if is_norm or "bias" in name.split("_"):
                exempt.add(id(parameter))
    trainable = [
        (name, parameter, 0.0 if id(parameter) in exempt else config.weight_decay)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    if not trainable:
        raise InputError("The model has no parameter to train: it has none, or all are frozen.")
    complex_names = [name for name, parameter, _ in trainable if parameter.is_complex()]
    if complex_names and not OPTIMIZERS[config.optimizer].takes_complex:
        raise InputError(
            f"The optimizer {config.optimizer!r} cannot step the complex weight "
            f"{complex_names[0]!r}. Use 'adamw', or store it with torch.view_as_real."
        )
    return trainable
