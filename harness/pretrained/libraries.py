"""Build a network from its config with transformers, timm or torchvision, and fill in its weights.

The libraries are handed values, never a path, so that they can neither unpickle nor fetch code.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from meta import Params

from ..core.errors import InputError, import_extra
from ..core.memory import check_memory

Head = Literal["classes", "next-token"]
_PURPOSE = "A pretrained model"
_MOST_LAYERS = 1000


@dataclass(frozen=True)
class Wanted:
    """`shape` is an image's, and None for text. A next-token head has no `classes`."""

    head: Head
    classes: int | None
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    torchvision: str | None


@dataclass(frozen=True)
class Network:
    """A model, with the names of its head's modules, and of the layers that got no weights."""

    model: nn.Module
    head: tuple[str, ...]
    new: tuple[str, ...]


def build_network(config: dict[str, Any], weights: Params | None, wanted: Wanted) -> Network:
    """Without `weights`, it has only the right structure."""
    if "model_type" in config and not wanted.torchvision:
        return _from_transformers(config, weights, wanted)
    if "architecture" not in config and not wanted.torchvision:
        raise InputError(
            "it has no config.json of transformers or timm. For the weights of a torchvision "
            "network, name that, as in torchvision='resnet18'."
        )
    if wanted.shape is None:
        raise InputError("it is an image model, and these are not images.")
    model, head = _torchvision(wanted) if wanted.torchvision else _timm(config, wanted)
    new = () if weights is None else _fill(model, weights, head)
    return Network(model.to(wanted.dtype), (head,), new)


def _from_transformers(stored: dict[str, Any], weights: Params | None, wanted: Wanted) -> Network:
    transformers = import_extra("transformers", "text", _PURPOSE)
    kind = stored["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and code "
            "that comes with a model is never run."
        )
    if "quantization_config" in stored:
        raise InputError("its weights are quantised. Give the model that they were made from.")
    config = transformers.CONFIG_MAPPING[kind].from_dict(_harmless(stored))
    cls = _model_class(transformers, config, wanted)
    if wanted.classes is not None:
        config.num_labels = wanted.classes
    with _quiet(transformers):
        _check_size(cls, config, wanted.dtype)
        # Eager attention has second derivatives, which MAML and a replay need.
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=weights or {},
            dtype=wanted.dtype,
            attn_implementation="eager",
            use_kernels=False,  # Or on a GPU it fetches kernels from the hub, and runs them.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    head = []
    if wanted.head == "classes":
        children = [(name, m) for name, m in model.named_children() if m is not model.base_model]
        head = [name for name, child in children if list(child.parameters())]
        if getattr(model.base_model, "pooler", None) and list(model.base_model.pooler.parameters()):
            head.append(f"{model.base_model_prefix}.pooler")
    lacking = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return Network(model, tuple(head), () if weights is None else _new_layers(lacking, head))


def _model_class(transformers: Any, config: Any, wanted: Wanted) -> Any:
    kind, causal = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False):
        raise InputError("it has an encoder and a decoder. Choose a causal model or an encoder.")
    if wanted.shape is not None:
        use, classes = "classify images", transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    elif wanted.head == "classes":
        use, classes = "classify texts", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    else:
        use, classes = "predict the next token", causal
        is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_masked and not getattr(config, "is_decoder", False):
            raise InputError(
                "it is an encoder, which sees the tokens that next-token asks it to predict. "
                "Choose a causal model, such as distilbert/distilgpt2, or a task with labels."
            )
    if kind not in classes:
        raise InputError(f"a model of the type {config.model_type!r} cannot {use}.")
    found = classes[kind]
    return found[0] if isinstance(found, tuple) else found


def _check_size(cls: Any, config: Any, dtype: torch.dtype) -> None:
    """What the weights lack is allocated too, so a config alone could fill the memory."""
    if (getattr(config, "num_hidden_layers", None) or 0) > _MOST_LAYERS:
        raise InputError(f"its config asks for more than {_MOST_LAYERS:,} layers.")
    with torch.device("meta"):
        size = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    check_memory(size * dtype.itemsize, "its weights", "Choose a smaller model.")


def _harmless(config: Any) -> Any:
    """An `attn_implementation` may name code on the hub, and a wrapped timm model a pickle."""
    if not isinstance(config, dict):
        return copy.deepcopy(config)
    if config.get("checkpoint_path") and "model_type" not in config:
        raise InputError("its config names a checkpoint_path, and only its safetensors are read.")
    return {k: _harmless(v) for k, v in config.items() if "_implementation" not in k}


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """It would report a new head as missing weights, and draw a progress bar."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _timm(config: dict[str, Any], wanted: Wanted) -> tuple[nn.Module, str]:
    timm, name = import_extra("timm", "text", _PURPOSE), config["architecture"]
    if not timm.is_model(name):
        raise InputError(f"timm {timm.__version__} has no model named {name!r}.")
    options = {**config.get("model_args", {}), "pretrained": False, "num_classes": wanted.classes}
    if "global_pool" in config:
        options["global_pool"] = config["global_pool"]
    model = timm.models.model_entrypoint(name)(**options)
    heads = [name for name, module in model.named_modules() if module is model.get_classifier()]
    if not heads:
        raise InputError("it has several heads. Choose a model with one.")
    return model, heads[0]


def _torchvision(wanted: Wanted) -> tuple[nn.Module, str]:
    from ..modalities.images.models.vision import Torchvision

    assert wanted.shape is not None and wanted.classes is not None  # noqa: PT018
    model = Torchvision(network=wanted.torchvision).build_for(
        (3, wanted.shape[1], wanted.shape[2]), wanted.classes
    )
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    return model, layers[-1]


def _fill(model: nn.Module, weights: Params, head: str) -> tuple[str, ...]:
    own = model.state_dict()
    # The auxiliary heads of GoogLeNet and Inception are left out of the network.
    known = (f"{head}.", "aux1.", "aux2.", "AuxLogits.")
    if others := [name for name in weights if name not in own and not name.startswith(known)]:
        raise InputError(f"its weights have a tensor {others[0]!r} that the network lacks.")
    fitting = {name: t for name, t in weights.items() if name in own and t.shape == own[name].shape}
    model.load_state_dict(fitting, strict=False)
    lacking = {name for name in own.keys() - fitting if not name.endswith("num_batches_tracked")}
    return _new_layers(lacking, [head])


def _new_layers(lacking: set[str], head: list[str]) -> tuple[str, ...]:
    """Only a head may start from nothing."""
    if others := sorted(n for n in lacking if not n.startswith(tuple(f"{h}." for h in head))):
        raise InputError(f"its weights lack the tensor {others[0]!r}, or have another shape there.")
    return tuple(sorted({name.rpartition(".")[0] for name in lacking}))
