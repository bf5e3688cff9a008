"""Make a Hugging Face or PEFT model answer `model(tensor)` with logits, as all others do.

Hooks do it, since a wrapper would change the parameters' names. Any other call is left alone.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..models.state import hooks_of


def transformer_in(model: nn.Module) -> Any:
    """The Hugging Face model that `model` is, or that PEFT wrapped to make it. Otherwise None."""
    # Whoever holds such a model has imported its library, and nobody else should wait for that.
    peft, modeling = sys.modules.get("peft"), sys.modules.get("transformers.modeling_utils")
    if peft and isinstance(model, peft.PeftModel):
        model = model.get_base_model()
    return model if modeling and isinstance(model, modeling.PreTrainedModel) else None


def by_own_names(model: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """PEFT saves an adapter under shorter names than those of its parameters in `model`."""
    peft = sys.modules.get("peft")
    if not (peft and isinstance(model, peft.PeftModel)):
        return state
    own = model.state_dict()
    names = {id(tensor): name for name, tensor in own.items()}
    saved = peft.get_peft_model_state_dict(
        model, own, model.active_adapter, save_embedding_layers=False
    )
    longer = {name: names[id(t)] for name, t in saved.items() if id(t) in names and name not in own}
    return {longer.get(name, name): tensor for name, tensor in state.items()}


def taking_tokens(model: nn.Module) -> nn.Module:
    """`model`, which now takes tokens that are padded on the right with -1."""
    if (transformer := transformer_in(model)) is None:
        return model
    config = transformer.config
    if (pad := getattr(config, "pad_token_id", None)) is None or pad < 0:  # Some Llamas have -1.
        # A causal classifier finds its last token by this. The end token is the usual choice.
        ends = getattr(config, "eos_token_id", None)
        config.pad_token_id = (ends[0] if isinstance(ends, list) else ends) or 0
    return _hooked(model, _token_keywords)


def is_language_model(model: nn.Module) -> bool:
    """Whether it is a Hugging Face model whose head scores each next token."""
    transformer = transformer_in(model)
    return transformer is not None and transformer.can_generate()


def taking_pixels(model: nn.Module) -> nn.Module:
    return model if transformer_in(model) is None else _hooked(model, _pixel_keywords)


def _token_keywords(transformer: Any, tokens: Tensor) -> dict[str, Any]:
    is_token = tokens >= 0
    return {
        "input_ids": tokens.where(is_token, transformer.config.pad_token_id),
        "attention_mask": is_token.long(),
        **({"use_cache": False} if getattr(transformer.config, "use_cache", False) else {}),
    }


def _pixel_keywords(transformer: Any, pixels: Tensor) -> dict[str, Any]:
    return {"pixel_values": pixels}


class _OurKeywords(dict[str, Any]):
    """By their type, the second hook knows a call that the first one rewrote."""


@dataclass(frozen=True)
class _AsKeywords:
    keywords: Callable[[Any, Tensor], dict[str, Any]]

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return None
        return (), _OurKeywords(self.keywords(transformer_in(model), args[0]), return_dict=True)


def _logits(model: nn.Module, _: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if not isinstance(kwargs, _OurKeywords):
        return None
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if logits is None:
        raise InputError(
            f"A {type(transformer_in(model)).__name__} has no head, so it gives no logits. Load "
            "it with a class such as AutoModelForCausalLM or AutoModelForSequenceClassification."
        )
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _hooked(model: nn.Module, keywords: Callable[[Any, Tensor], dict[str, Any]]) -> nn.Module:
    if not any(isinstance(hook, _AsKeywords) for hook in hooks_of(model)):
        model.register_forward_pre_hook(_AsKeywords(keywords), with_kwargs=True)
        model.register_forward_hook(_logits, with_kwargs=True)
    return model
