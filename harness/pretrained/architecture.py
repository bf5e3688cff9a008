"""The model "pretrained"."""

import re
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, PrivateAttr, field_validator, model_validator
from torch import nn

from ..core.errors import InputError, import_extra
from ..core.registry import SettingError
from ..modalities.images.inputs import ImageInput
from ..modalities.inputs import Inputs
from ..modalities.text.inputs import TextInput
from ..models.architecture import MODELS, Architecture
from ..tasks.task import TASKS, Task
from . import layers
from .base import Base, empty_base, read_base
from .libraries import Head, Wanted
from .lora import LoRA, adapter_files
from .snapshot import Snapshot, locate

_PREFIX = "hf:"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@MODELS.register("pretrained")
class Pretrained(Architecture):
    """A model of transformers, timm or torchvision, whole or with LoRA. It may be written hf:NAME.

    It needs the extra `text`. Only safetensors are read, and code that comes with a model is never
    run. Quantised and encoder-decoder models are refused. The hub is asked only for files that its
    local cache lacks.

    Image models take the dataset's size and normalisation, so set those to what the model expects.
    Grey images are repeated over three channels. Under LoRA, BatchNorm keeps its pretrained
    statistics.

    **The result.** A LoRA run ends by writing `adapter/`, with the head, for
    `PeftModel.from_pretrained`. The adapter is the server's, so weights that clients keep to
    themselves, as FedPer's head, are untrained in it. None is written if a defence such as PRECODE
    changed the model. A whole model has no adapter: load `model.safetensors` with
    `load_state_dict`, and pass `strict=False` if its embeddings were frozen. A causal classifier
    with no padding token trains with its end token as one, so set `config.pad_token_id` likewise to
    score padded batches.

    **The frozen base.** A run's files hold what was trained. They name the base by its source, its
    commit and a SHA-256 of its config and weights, and if those files change, resuming the run and
    opening its Observations are refused. If the base has moved, say where it is with
    `Observation.load(file, base=FOLDER)` or `--model hf:FOLDER`. `Observation.save` writes every
    weight, unless you pass `standalone=False`. `metamonkey invert --weights` takes a run's
    `model.safetensors`, with that run's `model` settings. A file that names its base is in format
    2, which older releases refuse by name.

    The server, clients, Observations and attacks of one process share one copy of the base, and
    each Ray worker holds one. Code that writes to it gets a copy of its own. A Hugging Face or PEFT
    model that you pass as an object is shared too, but it has no name, so its files hold all of it.

    Attributes:
        source: Its name on the Hugging Face hub, its folder, or a safetensors file.
        revision: A commit, tag or branch on the hub. By default it is the cached one, or else
            `main`. A run records the commit.
        sha256: The hash that its files must have. A run records it.
        torchvision: The torchvision network that the weights are for, such as "resnet18".
            torchvision's own downloads are pickles, so convert them to safetensors.
        head: "classes" or "next-token". In a federation it follows the task. "next-token" keeps a
            causal model's own head, and refuses an encoder, which would see the tokens that it must
            predict. "classes" trains the stored classification head if it has the right size, and
            otherwise a new one.
        lora: The settings of `LoRA`, or only its rank. Without it, the whole model trains.
        dtype: With "bfloat16", LoRA's base takes half the memory, and a whole model runs in mixed
            precision. Trained weights and messages stay float32.
        freeze_embeddings: Freezes a whole model's tables of tokens and positions, and an output
            layer that is tied to them. LoRA always does.
        dropout: False turns the model's own dropout off.
    """

    is_pretrained = True

    source: str
    revision: str | None = None
    sha256: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    torchvision: str | None = None
    head: Head | None = None
    lora: LoRA | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    freeze_embeddings: bool | None = None
    dropout: bool = True

    _structure: dict[str, Any] | None = PrivateAttr(default=None)

    @field_validator("source", mode="before")
    @classmethod
    def _hub_name_or_absolute(cls, source: Any) -> Any:
        if not isinstance(source, str | PathLike):
            return source
        if not str(source):
            raise ValueError("give a name on the Hugging Face hub, or a folder.")
        is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
        if is_name and not Path(source).exists():
            return source
        return str(Path(source).expanduser().resolve())

    @field_validator("lora", mode="before")
    @classmethod
    def _rank_alone(cls, lora: Any) -> Any:
        return {"rank": lora} if isinstance(lora, int | str) else lora

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.revision and Path(self.source).is_absolute():
            raise SettingError("revision", f"{self.source} is no name on the hub, so it has none.")
        if self.lora and self.freeze_embeddings is False:
            raise SettingError("freeze_embeddings", "LoRA always freezes them.")
        return self

    @classmethod
    def recognise(cls, value: Any) -> "Pretrained | None":
        is_ours = isinstance(value, str) and value.startswith(_PREFIX)
        return cls(source=value.removeprefix(_PREFIX)) if is_ours else None

    def pinned(self, stored: Mapping[str, Any] | None = None) -> Self:
        earlier = stored if stored and stored.get("source") == self.source else {}
        pins = {key: getattr(self, key) or earlier.get(key) for key in ("revision", "sha256")}
        import_extra("peft" if self.lora else "transformers", "text", "A pretrained model")
        found = self.model_copy(update=pins)._snapshot()
        return self.model_copy(update={"revision": found.revision, "sha256": found.sha256})

    def for_task(self, task: Task) -> Self:
        head = "next-token" if task.per_token else "classes"
        if self.head not in (None, head):
            raise SettingError("model.head", f"the task {TASKS.name_of(task)!r} needs {head!r}.")
        return self.model_copy(update={"head": head})

    def tokenizer(self) -> tuple[str, str | None]:
        return self.source, self.revision

    def base(self) -> dict[str, Any] | None:
        if self._structure is not None or self.sha256 is None:
            return None
        return {"source": self.source, "revision": self.revision, "sha256": self.sha256}

    def with_base(self, source: str | PathLike[str]) -> Self:
        moved = type(self)(source=source).source
        revision = None if Path(moved).is_absolute() else self.revision
        return self.model_copy(update={"source": moved, "revision": revision})

    def structure(self) -> dict[str, Any]:
        return self._snapshot().config if self._structure is None else self._structure

    def with_structure(self, structure: dict[str, Any]) -> Self:
        alone = self.model_copy()
        alone._structure = structure
        return alone

    def exported(self, model: nn.Module, is_defended: bool) -> dict[str, bytes]:
        if self.lora is None:
            return {}
        if is_defended:
            warnings.warn(
                "No adapter is written, since a defence changed the model in a way that one cannot "
                "hold. model.safetensors has every trained weight.",
                stacklevel=1,
            )
            return {}
        return adapter_files(model, self.source, self.revision)

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        wanted = self._wanted(inputs, classes)
        if self._structure is None:
            base = read_base(self._snapshot(), wanted)
        else:
            base = empty_base(self.source, self._structure, wanted)
        model = base.copy()
        if isinstance(inputs, TextInput):
            self._check_fits(model, inputs)
        if not self.dropout:
            layers.turn_dropout_off(model)
        model = self._with_lora(model, base, wanted) if self.lora else self._whole(model)
        if wanted.shape and wanted.shape[0] == 1:
            layers.accept_grey(model)
        layers.to_training_mode(model)
        return model

    def _whole(self, model: nn.Module) -> nn.Module:
        layers.train_whole(model, bool(self.freeze_embeddings))
        if self.dtype == "bfloat16":
            layers.compute_in_bfloat16(model)
        return model

    def _with_lora(self, model: nn.Module, base: Base, wanted: Wanted) -> nn.Module:
        assert self.lora is not None
        if self.dtype == "bfloat16":
            for name in base.network.head:
                for layer in model.get_submodule(name).modules():
                    if list(layer.parameters(recurse=False)):
                        layers.cast_inputs_of(layer)
        task_type = "SEQ_CLS" if wanted.head == "classes" else "CAUSAL_LM"
        model = self.lora.adapt(model, base, None if wanted.shape else task_type)
        if self.dtype == "bfloat16" and wanted.shape:
            layers.cast_inputs_of(model)
        return model

    def _wanted(self, inputs: Inputs, classes: int) -> Wanted:
        if not isinstance(inputs, TextInput | ImageInput):
            raise InputError("The model 'pretrained' takes texts or images, and these are neither.")
        head, shape = self.head or "classes", getattr(inputs, "shape", None)
        if shape and (head != "classes" or shape[0] not in (1, 3)):
            raise InputError("A pretrained image model classifies grey or RGB images.")
        dtype = getattr(torch, self.dtype) if self.lora else torch.float32
        return Wanted(head, classes if head == "classes" else None, shape, dtype, self.torchvision)

    def _snapshot(self) -> Snapshot:
        found = locate(self.source, self.revision)
        if self.sha256 not in (None, found.sha256):
            raise InputError(
                f"The pretrained model {self.source} has changed: the SHA-256 of its files was "
                f"{self.sha256}, and is {found.sha256}. Restore the files that it had."
            )
        return found

    def _check_fits(self, model: Any, inputs: TextInput) -> None:
        tokens = model.get_input_embeddings().num_embeddings
        if (inputs.vocabulary or 0) > tokens:
            raise InputError(
                f"The tokenizer has {inputs.vocabulary:,} tokens, and {self.source} knows only "
                f"{tokens:,}. Use the model's own tokenizer."
            )
        positions = getattr(model.config, "max_position_embeddings", None) or 0
        if 0 < positions < (inputs.max_length or 0):
            raise InputError(
                f"Texts may have {inputs.max_length:,} tokens, and {self.source} takes at most "
                f"{positions:,}. Lower dataset.max_length."
            )
