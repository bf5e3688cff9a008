"""An Observation as one safetensors file."""

from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from meta import Params
from meta.internals import buffers_of
from meta.params import LossFunction

from ..algorithms.algorithm import ALGORITHMS
from ..channel.channel import Channel
from ..channel.parts import check_shapes
from ..core.errors import InputError
from ..core.sharing import same_memory
from ..core.storage import NAMES_ITS_BASE, load_tensors, save_tensors, under_prefix, with_prefix
from ..modalities.inputs import INPUTS, Inputs
from ..models.architecture import MODELS, Blueprint
from ..models.defended import as_defended
from ..tasks.task import TASKS, Task
from ..training.local import LocalTraining
from .message import ObservedMessage

Observed = TypeVar("Observed", bound=ObservedMessage)

_FLAGS = ("probe", "crafted")


def write_observation(seen: ObservedMessage, path: Path, standalone: bool) -> None:
    weights, about_base = _weights_to_store(seen, standalone)
    tensors = with_prefix("weights", weights)
    tensors |= with_prefix("buffers", _unlisted_buffers(seen.model))
    tensors |= with_prefix("statistics", seen.statistics or {})
    tensors |= with_prefix("broadcast_extras", seen.broadcast_extras)
    tensors |= with_prefix("algorithm_state", seen.algorithm_state)
    tensors["payload"] = torch.frombuffer(bytearray(seen.payload), dtype=torch.uint8)
    if seen.labels is not None:
        tensors["labels"] = seen.labels
    header: dict[str, Any] = {
        "inputs": INPUTS.describe(seen.inputs),
        "training": seen.training and seen.training.model_dump(mode="json"),
        "channel": seen.channel.model_dump(mode="json"),
        "loss": "cross_entropy" if seen.loss_fn is cross_entropy else "custom",
        "blueprint": seen.blueprint and seen.blueprint.model_dump(mode="json"),
        "eval_modules": [name for name, m in seen.model.named_modules() if not m.training],
        "covered": list(seen.update),
        "caveats": seen.caveats,
        "clients": seen.clients,
    }
    if isinstance(seen.loss_fn, Task) and TASKS.holds(seen.loss_fn):
        header["task"] = TASKS.describe(seen.loss_fn)
    if seen.local_weights:
        header["local_weights"] = seen.local_weights
    if seen.algorithm is not None:
        header["algorithm"] = ALGORITHMS.describe(seen.algorithm)
        header |= {"round": seen.round, "client": seen.client}
    header |= {flag: True for flag in _FLAGS if getattr(seen, flag)}
    save_tensors(path, "observation", tensors, header | about_base)


def _weights_to_store(seen: ObservedMessage, standalone: bool) -> tuple[Params, dict[str, Any]]:
    """And what the header must say, for a reader to come by the rest of the model."""
    state = seen.model.state_dict()
    if seen.blueprint is None:
        return state, {}
    architecture = seen.blueprint.architecture
    own = state if standalone else seen.blueprint.without_base(state)
    if len(own) < len(state):
        return own, {"format_version": NAMES_ITS_BASE, "base": architecture.base()}
    structure = architecture.structure()
    return state, {} if structure is None else {"structure": structure}


def read_observation(
    cls: type[Observed],
    path: Path,
    model: nn.Module | None,
    loss_fn: LossFunction | None,
    base: str | PathLike[str] | None,
) -> Observed:
    tensors, header = load_tensors(path, "observation")
    try:
        if base is not None and "base" not in header:
            raise InputError("It holds all of its weights, so it needs no base. Leave that out.")
        loss_fn = loss_fn or _stored_loss(header)
        blueprint = _blueprint(header, base) if model is None or "base" in header else None
        inputs, channel = INPUTS.resolve(header["inputs"]), Channel(**header["channel"])
        if base is not None and blueprint is not None:
            inputs = _with_moved_tokenizer(inputs, header["base"], blueprint)
        weights = under_prefix("weights", tensors)
        if blueprint is not None:
            weights = blueprint.base_weights() | weights
        if model is not None:
            model = as_defended(model, weights.keys(), channel.defences, inputs)
            blueprint = None
        model = _restored(blueprint or model, weights, header)
        _restore_buffers(model, under_prefix("buffers", tensors))
        return cls(
            model=model,
            payload=tensors["payload"].numpy().tobytes(),
            inputs=inputs,
            training=header["training"] and LocalTraining(**header["training"]),
            channel=channel,
            loss_fn=loss_fn,
            labels=tensors.get("labels"),
            statistics=under_prefix("statistics", tensors) or None,
            blueprint=blueprint,
            caveats=tuple(map(str, header["caveats"])),
            clients=tuple(header["clients"]) if header.get("clients") else None,
            algorithm=header.get("algorithm") and ALGORITHMS.resolve(header["algorithm"]),
            round=int(header.get("round", 1)),
            client=int(header.get("client", 0)),
            broadcast_extras=under_prefix("broadcast_extras", tensors),
            algorithm_state=under_prefix("algorithm_state", tensors),
            local_weights=tuple(map(str, header.get("local_weights", ()))),
            probe=bool(header.get("probe")),
            crafted=bool(header.get("crafted")),
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path} is a damaged observation: {error!r}") from error


def _stored_loss(header: dict[str, Any]) -> LossFunction:
    if header["loss"] == "cross_entropy":
        return cross_entropy
    if "task" not in header:
        raise InputError("Its client had a loss of its own. Pass that as loss_fn.")
    if (name := header["task"]["name"]) not in TASKS:
        raise InputError(
            f"Its client's task, {name!r}, is not registered. Load the plug-in that has it, or "
            "pass it as loss_fn."
        )
    return TASKS.resolve(header["task"]).loss_fn


def _blueprint(header: dict[str, Any], base: str | PathLike[str] | None) -> Blueprint:
    stored = header["blueprint"]
    name = stored["architecture"]["name"] if stored else ""
    if not stored or name not in MODELS or MODELS[name].runs_user_code:
        raise InputError(
            "Its model is not a built-in one, and opening a file never runs code. "
            "Pass the model: model= in Python, or --model file.py:factory."
        )
    blueprint = Blueprint(**stored)
    architecture = blueprint.architecture
    if "structure" in header:
        architecture = architecture.with_structure(header["structure"])
    elif base is not None:
        architecture = architecture.with_base(base)
    return blueprint.model_copy(update={"architecture": architecture})


def _with_moved_tokenizer(inputs: Inputs, old: dict[str, Any], blueprint: Blueprint) -> Inputs:
    """A tokenizer that came with the base has moved with it."""
    new = blueprint.architecture.tokenizer()
    if new is None or getattr(inputs, "tokenizer", None) != old["source"]:
        return inputs
    return inputs.model_copy(update={"tokenizer": new[0], "revision": new[1]})


def _restored(
    source: nn.Module | Blueprint | None, weights: Params, header: dict[str, Any]
) -> nn.Module:
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    if isinstance(source, Blueprint):
        # On the meta device first, so that a false blueprint allocates nothing.
        # A pretrained model runs once as it is built, and its layers are checked one by one.
        if not source.architecture.is_pretrained:
            with torch.device("meta"):
                check_shapes(shapes, source.build().state_dict(), "The file")
        source = source.build()
    assert source is not None
    own = source.state_dict()
    check_shapes(shapes, own, "The file")
    # Writing a base's weight over itself would end its sharing.
    differing = {name: t for name, t in weights.items() if not same_memory(t, own[name])}
    source.load_state_dict(differing, strict=len(differing) == len(weights))
    for name, module in source.named_modules():
        module.training = name not in header["eval_modules"]
    for name, parameter in source.named_parameters():
        parameter.requires_grad_(name in header["covered"])
    return source


def _unlisted_buffers(model: nn.Module) -> Params:
    """The non-persistent ones, which `state_dict` leaves out. safetensors takes no sparse one."""
    listed = model.state_dict()
    return {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name not in listed and buffer.layout == torch.strided
    }


def _restore_buffers(model: nn.Module, buffers: Params) -> None:
    device = next(model.parameters()).device
    modules = dict(model.named_modules(remove_duplicate=False))
    listed = model.state_dict() if buffers else {}
    for name, buffer in buffers.items():
        path, _, own = name.rpartition(".")
        if path not in modules or own not in buffers_of(modules[path]) or name in listed:
            raise InputError(f"The model has no non-persistent buffer {name!r}.")
        # Not copied in place: a cache may have another shape, or be None, in a fresh model.
        setattr(modules[path], own, buffer.to(device))
