"""`SimpleOptimizer` as a ComfyUI node.

To add the node, install MetaMonkey in ComfyUI's environment, and put the line
`from harness.comfy import NODE_CLASS_MAPPINGS` in `custom_nodes/metamonkey_nodes.py`. The tests
call the node as ComfyUI does, but without ComfyUI.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from meta.internals import buffers_of, parameters_of

from .core.errors import InputError
from .training.optimizers import OptimizerConfig, build_optimizer

_LEAST_RATE, _GREATEST_RATE = 1e-10, 1.0


class PtoSimple:
    """Makes the optimizer `W -= learning_rate * G` for a model's unfrozen parameters.

    The node is in the category Training. It takes a `model` (`PTMODEL`) and a `learning_rate` (from
    1e-10 to 1, by default 0.001), and returns a `PTOPTIMIZER`.

    ComfyUI runs nodes in inference mode, and a tensor that was made there can never train. So this
    node replaces any such tensor of the model with an ordinary copy, and tied weights stay tied.
    The node that trains must itself leave inference mode.
    """

    RETURN_TYPES = ("PTOPTIMIZER",)
    FUNCTION = "f"
    CATEGORY = "Training"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """The node's inputs, as ComfyUI asks for them."""
        rate = {"default": 0.001, "min": _LEAST_RATE, "max": _GREATEST_RATE, "step": _LEAST_RATE}
        return {"required": {"model": ("PTMODEL", {}), "learning_rate": ("FLOAT", rate)}}

    def f(self, model: nn.Module, learning_rate: float) -> tuple[torch.optim.Optimizer]:
        """Run the node. ComfyUI expects its one output in a tuple."""
        if not _LEAST_RATE <= learning_rate <= _GREATEST_RATE:
            raise InputError(
                f"learning_rate must be from {_LEAST_RATE:g} to {_GREATEST_RATE:g}, "
                f"not {learning_rate}."
            )
        config = OptimizerConfig(optimizer="simple", learning_rate=learning_rate)
        with torch.inference_mode(False):
            _replace_inference_tensors(model)
            return (build_optimizer(model, config),)


def _replace_inference_tensors(model: nn.Module) -> None:
    """ComfyUI runs nodes in inference mode, and a tensor that was made there can never train."""
    copies: dict[Tensor, Tensor] = {}  # By identity, so that tied weights stay tied.
    for module in model.modules():
        for name, tensor in {**vars(module), **parameters_of(module), **buffers_of(module)}.items():
            if isinstance(tensor, Tensor) and not is_lazy(tensor) and tensor.is_inference():
                setattr(module, name, copies.setdefault(tensor, _ordinary_copy(tensor)))


def _ordinary_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


NODE_CLASS_MAPPINGS = {"PtoSimple": PtoSimple}
"""The nodes by name, as ComfyUI looks for them."""
NODE_DISPLAY_NAME_MAPPINGS = {"PtoSimple": "Pto Simple"}
"""The titles that ComfyUI shows for them."""

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "PtoSimple"]
