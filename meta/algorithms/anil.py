"""ANIL: adapt the head alone."""

import re
from collections.abc import Sequence
from typing import Unpack

from torch import nn

from ..params import LossFunction, Params
from .learner import Options
from .maml import MAML

# The names in loralib, timm, torchtune and most hand-written layers, and peft's soft prompts.
_ADAPTER_NAME = re.compile(
    r"(?<![a-z])lora[._]?(embedding_)?(a|b|up|down|magnitude)(?![a-z])"
    r"|(^|\.)prompt_encoder\.",
    re.IGNORECASE,
)
# In a class such as LoRALinear, the factors' own names often leave that word out.
_LORA_CLASS = re.compile("LoRA|LORA|Lora")
_FACTOR_NAMES = "A", "B", "a", "b", "up", "down"


class ANIL(MAML):
    """MAML whose inner loop steps only the head. The outer loop still learns every weight.

    `learner.head` lists what adapts. What you name as the head adapts whole, with any adapters
    inside it. With the default, a peft model needs its head in `modules_to_save`, or it is refused.

    Args:
        head: The name of a submodule or parameter, or several. By default it is the last
            registered submodule that has trainable parameters of its own, other than an adapter
            such as a LoRA factor.

    `MAML` and `MetaLearner` describe the other arguments.

    Raghu, Raghu, Bengio and Vinyals, "Rapid Learning or Feature Reuse?", 2020.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        head: str | Sequence[str] | None = None,
        first_order: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, loss_fn, lr=lr, steps=steps, first_order=first_order, **options)
        self.head = _head_parameters(model, [head] if isinstance(head, str) else head)
        """The names of the parameters that adapt."""

    def _start(self) -> Params:
        return {name: p for name, p in super()._start().items() if name in self.head}


def _head_parameters(model: nn.Module, head: Sequence[str] | None) -> tuple[str, ...]:
    # A tied weight may belong to the head under its second name.
    named = model.named_parameters(remove_duplicate=False)
    trainable = {name: p for name, p in named if p.requires_grad}
    if head is None:
        head = _default_head(model)
    if not head:
        raise ValueError("head is empty, so nothing would adapt.")
    chosen = set()
    for part in head:
        found = {id(p) for name, p in trainable.items() if f"{name}.".startswith(f"{part}.")}
        if not found:
            raise ValueError(
                f"head={part!r} names no trainable submodule or parameter. "
                f"The last parameters are {list(trainable)[-4:]}."
            )
        chosen |= found
    return tuple(name for name, p in model.named_parameters() if id(p) in chosen)


def _default_head(model: nn.Module) -> list[str]:
    named = dict(model.named_parameters(remove_duplicate=False))
    adapters = _adapter_parameters(model)
    candidates = [name for name, p in named.items() if p.requires_grad and id(p) not in adapters]
    if any(p.requires_grad and id(p) in adapters for p in named.values()):
        # LoRA may train the biases of frozen layers too, which does not make them heads.
        frozen = {_layer_of(name) for name, p in named.items() if not p.requires_grad}
        candidates = [name for name in candidates if _layer_of(name) not in frozen]
    if not candidates:
        raise ValueError(
            "The model has no trainable head: it trains only adapters, such as LoRA factors. "
            "Unfreeze the head (in peft, list it in modules_to_save), or name what should adapt "
            "with head=."
        )
    return [name for name in candidates if _layer_of(name) == _layer_of(candidates[-1])]


def _adapter_parameters(model: nn.Module) -> set[int]:
    listed = tuple(
        f"{prefix}.{part}.".lstrip(".")
        for prefix, layer in model.named_modules()
        for part in _adapter_parts(layer)
    )
    named = model.named_parameters(remove_duplicate=False)
    return {id(p) for n, p in named if f"{n}.".startswith(listed) or _ADAPTER_NAME.search(n)}


def _adapter_parts(layer: nn.Module) -> list[str]:
    # Each of peft's layers lists its adapters. A copy of a whole module is listed among them.
    listed = [x for x in getattr(layer, "adapter_layer_names", ()) if x != "modules_to_save"]
    return [*listed, *_FACTOR_NAMES] if _LORA_CLASS.search(type(layer).__name__) else listed


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]
