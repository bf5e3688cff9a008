"""torchvision's classifiers, untrained."""

import difflib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from pydantic import field_validator
from torch import nn
from torch.overrides import TorchFunctionMode

from ....core.errors import InputError
from ....core.settings import plain_name
from ....models.architecture import MODELS
from .architecture import ImageArchitecture


@MODELS.register("torchvision")
class Torchvision(ImageArchitecture):
    """A torchvision classifier such as resnet18, which may also be named directly.

    Its head fits the classes, and its first convolution the channels. Nothing is downloaded.

    It starts untrained, and has no auxiliary heads. It keeps its strides, so some networks need
    large images.
    """

    network: str

    @field_validator("network")
    @classmethod
    def _known(cls, network: str) -> str:
        from torchvision import models

        names = {plain_name(name): name for name in models.list_models(models)}
        if plain_name(network) in names:
            return names[plain_name(network)]
        nearest = difflib.get_close_matches(network.lower(), [*MODELS, *names.values()], 1, 0.5)
        raise InputError(
            f"There is no model named {network!r}. "
            + (f"Did you mean {nearest[0]!r}? " if nearest else "")
            + f"Choices: {', '.join(sorted(MODELS))}, a torchvision name, or file.py:factory."
        )

    @classmethod
    def recognise(cls, value: Any) -> "Torchvision | None":
        return cls(network=cls._known(value)) if isinstance(value, str) else None

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        from torchvision import models

        options = self._options(shape[1], shape[2])
        with _ArithmeticOnCPU() if self.network.startswith("regnet") else nullcontext():
            model = models.get_model(self.network, weights=None, num_classes=classes, **options)
        stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        if stem.in_channels != shape[0]:
            stem.in_channels = shape[0]
            stem.weight = nn.Parameter(torch.empty(stem.out_channels, shape[0], *stem.kernel_size))
            stem.reset_parameters()
        return model

    def _options(self, height: int, width: int) -> dict[str, Any]:
        if self.network in ("googlenet", "inception_v3"):
            # Their auxiliary heads would make the output a tuple in training.
            return {"aux_logits": False, "init_weights": True}
        if self.network.startswith("vit_"):
            patch = int(self.network.rpartition("_")[2])
            if height != width or height % patch:
                raise InputError(
                    f"model: {self.network} takes square images whose side is a multiple of "
                    f"{patch}, not {width}x{height}."
                )
            return {"image_size": height}
        return {}


class _ArithmeticOnCPU(TorchFunctionMode):
    """A RegNet works its widths out in tensors, which hold no values on the meta device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        device = {"device": "cpu"} if func in (torch.arange, torch.tensor) else {}
        return func(*args, **(kwargs or {}) | device)
