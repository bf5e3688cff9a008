"""Every optimizer that the factory knows: how to build it, and its differentiable twin."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch

from meta import optim

from ...core.errors import import_extra
from ...core.registry import Component, Registry
from .layout import can_fuse, taking_any_gradient
from .libraries import import_bitsandbytes
from .settings import OptimizerSettings
from .simple import SimpleOptimizer

Groups = list[dict[str, Any]]
Decays = dict[str, float]


class OptimizerKind(Component):
    """How to build one optimizer and its twin from an `OptimizerSettings`."""

    honours: ClassVar[tuple[str, ...]] = ("weight_decay",)
    default_rate: ClassVar[float] = 1e-3
    exact_twin: ClassVar[bool] = True
    takes_complex: ClassVar[bool] = True

    @abstractmethod
    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer: ...

    @abstractmethod
    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer: ...


OPTIMIZERS: Registry[OptimizerKind] = Registry("optimizer", OptimizerKind)


@OPTIMIZERS.register("simple")
class Simple(OptimizerKind):
    """`W -= lr * G`."""

    honours = ()
    default_rate = 0.1

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        return SimpleOptimizer(groups, config.learning_rate)

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.SGD(config.learning_rate)


@OPTIMIZERS.register("sgd")
class SGD(OptimizerKind):
    """torch's SGD."""

    honours = ("weight_decay", "sgd_momentum")
    default_rate = 0.1

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(groups, config.learning_rate, momentum=config.sgd_momentum)
        # Only decay needs dense gradients.
        return taking_any_gradient(optimizer) if config.weight_decay else optimizer

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.SGD(config.learning_rate, weight_decay=decays, momentum=config.sgd_momentum)


@OPTIMIZERS.register("adam")
class Adam(OptimizerKind):
    """torch's Adam, fused where the parameters allow. Decay joins the gradient."""

    honours = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        return _torch_adam(torch.optim.Adam, groups, config)

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.Adam(weight_decay=decays, **_adam_settings(config))


@OPTIMIZERS.register("adamw_torch_fused")
@OPTIMIZERS.register("adamw_torch")
@OPTIMIZERS.register("adamw")
class AdamW(Adam):
    """torch's AdamW, fused where the parameters allow. Decay shrinks the weights directly."""

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        return _torch_adam(torch.optim.AdamW, groups, config)

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.AdamW(weight_decay=decays, **_adam_settings(config))


class BitsAndBytesAdamW(AdamW):
    class_name: ClassVar[str]
    takes_complex = False

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        library = import_bitsandbytes(f"The optimizer {config.optimizer!r}")
        build = getattr(library.optim, self.class_name)
        return taking_any_gradient(build(groups, weight_decay=0.0, **_adam_settings(config)))


@OPTIMIZERS.register("adamw_8bit")
class AdamW8bit(BitsAndBytesAdamW):
    """bitsandbytes' AdamW with 8-bit moments. Its twin keeps them unrounded."""

    class_name = "AdamW8bit"
    exact_twin = False


@OPTIMIZERS.register("paged_adamw_8bit")
class PagedAdamW8bit(AdamW8bit):
    """bitsandbytes' 8-bit AdamW, whose moments leave a full GPU. Its twin keeps them unrounded."""

    class_name = "PagedAdamW8bit"


@OPTIMIZERS.register("paged_adamw")
class PagedAdamW(BitsAndBytesAdamW):
    """bitsandbytes' AdamW, whose moments leave a full GPU."""

    class_name = "PagedAdamW"


@OPTIMIZERS.register("paged_adamw_32bit")
class PagedAdamW32bit(BitsAndBytesAdamW):
    """bitsandbytes' AdamW, whose 32-bit moments leave a full GPU."""

    class_name = "PagedAdamW32bit"


@OPTIMIZERS.register("adafactor")
class Adafactor(OptimizerKind):
    """transformers' Adafactor, with a fixed rate and no parameter scaling."""

    takes_complex = False

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        library = import_extra("transformers.optimization", "optim", "The optimizer 'adafactor'")
        return taking_any_gradient(
            library.Adafactor(
                groups, lr=config.learning_rate, relative_step=False, scale_parameter=False
            )
        )

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.Adafactor(config.learning_rate, weight_decay=decays)


@OPTIMIZERS.register("adagrad")
class Adagrad(OptimizerKind):
    """torch's Adagrad."""

    default_rate = 1e-2

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        return taking_any_gradient(torch.optim.Adagrad(groups, config.learning_rate))

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.Adagrad(config.learning_rate, weight_decay=decays)


@OPTIMIZERS.register("rmsprop")
class RMSprop(OptimizerKind):
    """torch's RMSprop."""

    def real(self, groups: Groups, config: OptimizerSettings) -> torch.optim.Optimizer:
        return taking_any_gradient(torch.optim.RMSprop(groups, config.learning_rate))

    def twin(self, decays: Decays, config: OptimizerSettings) -> optim.Optimizer:
        return optim.RMSprop(config.learning_rate, weight_decay=decays)


def _adam_settings(config: OptimizerSettings) -> dict[str, Any]:
    beta1 = 0.9 if config.adam_beta1 is None else config.adam_beta1
    beta2 = 0.999 if config.adam_beta2 is None else config.adam_beta2
    return {"lr": config.learning_rate, "betas": (beta1, beta2), "eps": config.adam_epsilon or 1e-8}


def _torch_adam(
    build: type[torch.optim.Adam], groups: Groups, config: OptimizerSettings
) -> torch.optim.Optimizer:
    fused = can_fuse(weight for group in groups for weight in group["params"])
    return taking_any_gradient(
        build(groups, weight_decay=0.0, fused=fused or None, **_adam_settings(config))
    )
