"""Read other people's checkpoints, without running any code that they hold."""

import json
import pickle
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from meta import Params

from ..core.errors import InputError, suggest
from ..core.sharing import is_shared
from ..core.storage import HEADER_KEY

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")


def read_weights(path: str | PathLike[str]) -> Params:
    """The tensors of a safetensors or torch file, by the names that an unwrapped model has.

    A torch file must load with `weights_only=True`. The prefixes `module.` and `_orig_mod.` are
    dropped, and the tensors may lie under one of the keys `state_dict`, `model_state_dict`,
    `model_state`, `model`, `net` and `weights`.
    """
    path = Path(path).expanduser()
    state = _unwrapped(_read(path), path)
    return {plain: state[name].detach() for plain, name in _plain_names(state).items()}


def load_weights(
    model: nn.Module, path: str | PathLike[str], base: Mapping[str, Any] | None = None
) -> None:
    """Copy a checkpoint into `model`. One that does not fit is refused, and changes nothing.

    `base` names the model's pretrained base, which a run's checkpoint leaves out.

    The file is read by `read_weights`. A missing, unknown, misshapen or NaN tensor is named.
    """
    stored = read_weights(path)
    own = model.state_dict(keep_vars=True)
    names = _plain_names(own)
    if named := _base_named_in(Path(path).expanduser()):
        if base is None or named.get("sha256") != base["sha256"]:
            raise InputError(
                f"{path} was trained on the pretrained model {named.get('source')}, and this "
                "model's base is another. Give that one, with the run's settings."
            )
        names = {p: name for p, name in names.items() if p in stored or not is_shared(own[name])}
    missing = [plain for plain in names if plain not in stored]
    for plain, tensor in stored.items():
        if plain not in names:
            hint = suggest(plain, missing) if missing else ""
            raise InputError(f"{path} has a tensor {plain!r} that the model lacks. {hint}".strip())
        _check_fit(tensor, own[names[plain]], f"{path}: the tensor {plain!r}")

    # By identity, since a file may hold tied tensors under only one of their names.
    values = {id(own[names[plain]]): tensor for plain, tensor in stored.items()}
    for plain in missing:
        if id(own[names[plain]]) not in values and not plain.endswith("num_batches_tracked"):
            raise InputError(f"{path} lacks the model's tensor {plain!r}.")
    state = {name: values.get(id(own[name]), own[name]) for name in names.values()}
    model.load_state_dict(state, strict=not named)


def _base_named_in(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()[HEADER_KEY])["base"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return {}  # No run on a base wrote it.


def _check_fit(stored: Tensor, own: Tensor, subject: str) -> None:
    if not is_lazy(own) and stored.shape != own.shape:
        raise InputError(
            f"{subject} has the shape {tuple(stored.shape)}, but the model's is {tuple(own.shape)}."
        )
    if own.is_floating_point() and not stored.is_floating_point():
        raise InputError(f"{subject} holds {stored.dtype}, but the model's holds {own.dtype}.")
    if stored.isnan().any():
        raise InputError(f"{subject} holds NaN.")


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(9)
            file.seek(0)
            if start[8:] == b"{":
                return safetensors.torch.load(file.read())
            if start.startswith((b"PK", b"\x80")):
                return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds more than tensors{f' ({named[1]})' if named else ''}, and reading it "
            "could run code. Save model.state_dict() alone."
        ) from None
    except Exception as error:  # A damaged archive fails in almost any way.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or repr(error)
        raise InputError(f"{path} cannot be read: {cause}") from None
    if start == b"version h":
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file itself with git lfs pull.")
    raise InputError(f"{path} is neither a safetensors file nor a torch file.")


def _unwrapped(content: Any, path: Path) -> Mapping[str, Tensor]:
    if not isinstance(content, Mapping) or not content:
        raise InputError(f"{path} holds no tensors by name. Save model.state_dict().")
    inner = [key for key in _WRAPPING_KEYS if isinstance(content.get(key), Mapping)]
    if len(inner) > 1:
        raise InputError(f"{path} holds both {inner[0]!r} and {inner[1]!r}. Save one by itself.")
    if inner:
        return _unwrapped(content[inner[0]], path)
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise InputError(
                f"{path}: {name!r} is no named tensor. Save the state dict by itself, or under "
                f"one of these keys: {', '.join(_WRAPPING_KEYS)}."
            )
    return content


def _plain_names(names: Iterable[str]) -> dict[str, str]:
    """Each name, under what it is without the marks of torch.compile and DataParallel."""
    plain = {re.sub(r"(?<![^.])_orig_mod\.", "", name): name for name in names}
    while plain and all(name.startswith("module.") for name in plain):
        plain = {name.removeprefix("module."): full for name, full in plain.items()}
    return plain
