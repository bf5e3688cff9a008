"""LoRA (Hu et al., 2022) and FFA-LoRA (Sun et al., 2024), through peft."""

import json
import warnings
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import nn

from ..core.errors import import_extra, suggest
from ..core.registry import Component, SettingError
from ..core.storage import tensor_bytes
from .base import Base

ADAPTER_FOLDER = "adapter"


class LoRA(Component):
    """Each target layer adds `alpha / rank * B @ A` to its frozen weight. B starts at zero.

    Clients send updates of A and B, and the server averages each separately. The product of the
    averages is not the average of the products: they differ by
    `mean((B - mean(B)) @ (A - mean(A)))`, which is lost in each round. That term is small while
    clients stay close, and grows with their steps and with the difference between their data. Noise
    on both factors also enters the product multiplied.

    Hu et al., "LoRA", 2022, and for `freeze_a` Sun et al., 2024.

    Attributes:
        rank: The inner size of the product `B @ A`.
        alpha: The scale. It is twice the rank, unless it is given.
        targets: The ends of the layers' names, or "all" for every linear and ungrouped
            convolutional layer. By default they are peft's choice for this type of model or, where
            it has none, all.
        dropout: The share of an adapter's inputs that is dropped in training.
        freeze_a: FFA-LoRA. Every client keeps the same random A, and only B trains and travels.
            Averaging is then exact, noise enters linearly and messages are smaller, but the model
            can change only along the `rank` directions that A reads.
    """

    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    targets: tuple[str, ...] | None = Field(default=None, min_length=1)
    dropout: float = Field(default=0, ge=0, lt=1)
    freeze_a: bool = False

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_more(cls, targets: Any) -> Any:
        return targets.split(",") if isinstance(targets, str) else targets

    def adapt(self, model: nn.Module, base: Base, task_type: str | None) -> nn.Module:
        """A `PeftModel` around `model`, a copy of `base`. Its adapters and its head train."""
        peft = _peft()
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=self._layers(model, base),
            modules_to_save=list(base.network.head) or None,
            task_type=task_type,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer.
            adapted = peft.get_peft_model(model, config)
        for name, weight in adapted.named_parameters():
            if self.freeze_a and ".lora_A." in name:
                weight.requires_grad = False
        return adapted

    def _layers(self, model: nn.Module, base: Base) -> list[str]:
        from transformers.pytorch_utils import Conv1D

        output = getattr(model, "get_output_embeddings", lambda: None)()
        head = tuple(f"{name}." for name in base.network.head)
        able = [
            name
            for name in base.called
            if isinstance(layer := model.get_submodule(name), nn.Linear | nn.Conv2d | Conv1D)
            and getattr(layer, "groups", 1) == 1
            and layer is not output
            and not f"{name}.".startswith(head)
        ]

        def ending_in(ends: Any) -> list[str]:
            return [name for name in able if f".{name}".endswith(tuple(f".{end}" for end in ends))]

        if self.targets is None:
            usual = _peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            kind = getattr(getattr(model, "config", None), "model_type", None)
            return ending_in(usual.get(kind, ())) or able
        if self.targets == ("all",):
            return able
        if unknown := [end for end in self.targets if not ending_in([end])]:
            choices = {name.rpartition(".")[2] for name in able} | {"all"}
            raise SettingError(
                "model.lora.targets",
                f"no layer that can take an adapter is named {unknown[0]!r}. "
                + suggest(unknown[0], choices),
            )
        return ending_in(self.targets)


def adapter_files(model: Any, source: str, revision: str | None) -> dict[str, bytes]:
    """What `PeftModel.from_pretrained` reads."""
    settings = model.peft_config["default"].to_dict()
    settings |= {"base_model_name_or_path": source, "revision": revision, "inference_mode": True}
    text = json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"
    state = _peft().get_peft_model_state_dict(model, save_embedding_layers=False)
    return {
        f"{ADAPTER_FOLDER}/adapter_config.json": text.encode(),
        f"{ADAPTER_FOLDER}/adapter_model.safetensors": tensor_bytes(state, {"format": "pt"}),
    }


def _peft() -> Any:
    return import_extra("peft", "text", "LoRA")
