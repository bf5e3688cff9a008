"""What every compressor shares: naming, bookkeeping and the checks on what arrives."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from typing import Any, ClassVar

import torch
from torch import Tensor

from meta import Params

from ..core.devices import usable_device
from ..core.errors import InputError
from ..core.randomness import secret_stream
from ..core.registry import Registry
from ..privacy.distortion import Stage
from .parts import (
    COMPRESSIBLE,
    SEPARATOR,
    SIGNATURE,
    TEMPLATE,
    Contents,
    Encoded,
    check_declared,
    gather,
    is_finite,
)
from .parts import check_shapes as check_shapes
from .payload import PayloadError, from_bytes, load_payload

StandIn = Callable[[Params], Params]
Imitation = Callable[[Tensor], Tensor]
Source = Mapping[str, Tensor] | bytes | str | PathLike[str]


class Compressor(Stage):
    """The base class of compressors, which turn named tensors into fewer bytes, and back.

    Tensors of float16, bfloat16, float32 and float64 are compressed, and come back in their own
    dtype. Empty tensors and other dtypes, such as BatchNorm's counter, travel as they are.
    `decompress_from_state_dict` and `decompress_module_from_state_dict` are named as in the
    compressed-tensors library.

    A subclass writes `encode` and `decode` for one floating-point tensor, lists the parts that
    `encode` returns in `compression_param_names`, and is registered in `COMPRESSORS`. Its typed
    fields are its settings. They travel in the payload, so draw randomness from `generator`, and
    never from a seed among them.

    It may also write `check`, to refuse bad parts with `encoded.expect(part, shape, dtype)`.
    Without that, an error in `decode` still becomes a `PayloadError`. `imitate` gives an attacker a
    differentiable *stand-in* for the compression, made from the payload alone. Its default is the
    identity, with which an attack knows nothing of the compressor.
    """

    compression_param_names: ClassVar[tuple[str, ...]] = ()
    lossless: ClassVar[bool] = False
    """Whether tensors travel as they are. Otherwise NaN and infinity are refused at both ends."""

    @abstractmethod
    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params | None:
        """The parts that stand for `tensor`, or None to let it travel as it is."""

    @abstractmethod
    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        """The tensor that `parts` stand for, in any floating-point dtype."""

    def encode_all(self, tensors: Params, generator: torch.Generator) -> dict[str, Params]:
        """Override this to decide across tensors. Those left out travel as they are."""
        encoded = {name: self.encode(tensor, generator) for name, tensor in tensors.items()}
        return {name: parts for name, parts in encoded.items() if parts is not None}

    def check(self, encoded: Encoded) -> None:
        """Raise `PayloadError` for parts that `encode` cannot have made. Runs before `decode`."""

    def check_all(self, encoded: Mapping[str, Encoded]) -> None:
        """Extend this to check across tensors."""
        self._check_each(encoded)

    def check_error_feedback(self) -> None:
        """Raise `InputError` if a residual would grow without bound under these settings."""

    def imitate(self, encoded: Encoded) -> Imitation:
        """A differentiable function that takes the true tensor to the received one."""
        return lambda tensor: tensor

    def stand_in(self, payload: Params) -> StandIn:
        """A differentiable imitation of what happened to the update in `payload`."""
        imitations = self.imitate_all(_only_encoded(self._read(payload, None)))
        return lambda update: {
            name: imitations[name](tensor) if name in imitations else tensor
            for name, tensor in update.items()
        }

    def imitate_all(self, encoded: Mapping[str, Encoded]) -> dict[str, Imitation]:
        """Override this where an imitation depends on the other tensors."""
        return {name: self.imitate(item) for name, item in encoded.items()}

    def compress(
        self, state: Mapping[str, Tensor], generator: torch.Generator | None = None
    ) -> Params:
        """Everything that travels. It shares no memory with `state`.

        Args:
            state: Tensors by name, such as an update or a state dict.
            generator: Fixes any random choice. By default they are fresh each time.
        """
        tensors = {name: _sendable(name, tensor) for name, tensor in state.items()}
        if self.lossless:
            return {name: _copy(tensor) for name, tensor in tensors.items()}
        generator = generator or secret_stream()
        floats = {n: t for n, t in tensors.items() if t.dtype in COMPRESSIBLE and t.numel()}
        for name, tensor in floats.items():
            if not is_finite(tensor):
                raise PayloadError(f"{name!r} holds NaN or infinity, which compression would hide.")
        encoded = self.encode_all(floats, generator)
        payload = {SIGNATURE: torch.frombuffer(bytearray(self._signature()), dtype=torch.uint8)}
        for name, tensor in tensors.items():
            if name in encoded:
                payload |= self._label(name, tensor, encoded[name])
            else:
                payload[name] = _copy(tensor)
        return payload

    def decompress(
        self,
        payload: Source,
        *,
        like: Mapping[str, Tensor] | None = None,
        device: str | torch.device | None = None,
    ) -> Params:
        """The tensors that a payload stands for. A bad payload raises `PayloadError`.

        Args:
            payload: What `compress` returned, its bytes, or the path of its file.
            like: The model's tensors. Other names, shapes or dtypes, NaN and infinity are refused
                before any tensor is rebuilt. Without `like`, the payload may expand to 1 GiB.
            device: Where to rebuild them. By default, where the payload's tensors are.
        """
        return dict(self.decompress_lazily(payload, like=like, device=device))

    def decompress_lazily(
        self,
        payload: Source,
        *,
        like: Mapping[str, Tensor] | None = None,
        device: str | torch.device | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Check the whole payload now, and rebuild each `(name, tensor)` when it is asked for."""
        target = None if device is None else usable_device(device)
        contents = self._read(payload, like)
        return ((name, self._rebuild(name, contents[name], target)) for name in like or contents)

    def decompress_from_state_dict(
        self, state_dict: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each `(name, tensor)` of a payload in memory, rebuilt when it is asked for."""
        return self.decompress_lazily(_in_memory(state_dict))

    def decompress_module_from_state_dict(
        self, prefix: str, state_dict: Mapping[str, Tensor]
    ) -> Params:
        """One module's tensors, under their full names. No other module's are read or checked.

        Args:
            prefix: The module's path in the model, such as "layer1.0". Its submodules are included.
            state_dict: What `compress` returned, or its entries for this module. Keep the entry
                ":compressor" among them to have the compressor and its settings checked.
        """
        if not isinstance(prefix, str):
            raise InputError(f"prefix must be a module's path, not a {type(prefix).__name__}.")
        start = f"{prefix.removesuffix('.')}." if prefix else ""
        entries = {key: value for key, value in _in_memory(state_dict).items() if key != SIGNATURE}
        own = {key: value for key, value in entries.items() if str(key).startswith(start)}
        if entries and not own:
            raise PayloadError(
                f"The payload has no tensor of the module {prefix!r}. "
                f"Its first entry is {next(iter(entries))!r}."
            )
        if SIGNATURE in state_dict or len(own) < len(entries):
            self._check_signature(state_dict.get(SIGNATURE))
        contents = self._gathered(own, None)
        # A check across tensors, such as the count of a global top-k, holds only for all of them.
        is_whole = not prefix and SIGNATURE in state_dict
        (self.check_all if is_whole else self._check_each)(_only_encoded(contents))
        return {name: self._rebuild(name, item, None) for name, item in contents.items()}

    def _check_each(self, encoded: Mapping[str, Encoded]) -> None:
        for name, item in encoded.items():
            try:
                self.check(item)
            except Exception as error:
                raise PayloadError(f"The payload's {name!r} is corrupt. {error}") from error

    def _signature(self) -> bytes:
        if self.lossless:
            return b""
        return json.dumps(COMPRESSORS.describe(self), separators=(",", ":")).encode()

    def _label(self, name: str, tensor: Tensor, parts: Params) -> Params:
        if parts.keys() != set(self.compression_param_names) or TEMPLATE in parts:
            raise InputError(
                f"{type(self).__name__}.encode returned the parts {sorted(parts)}. They must be "
                f"its compression_param_names, {self.compression_param_names}, never {TEMPLATE!r}."
            )
        labelled = {f"{name}{SEPARATOR}{TEMPLATE}": tensor.new_empty((0, *tensor.shape))}
        for part, value in parts.items():
            if not is_finite(value):
                raise PayloadError(
                    f"{name!r} overflows {value.dtype} under {self._signature().decode()}."
                )
            labelled[f"{name}{SEPARATOR}{part}"] = _copy(value.to(tensor.device))
        return labelled

    def _read(self, payload: Source, like: Mapping[str, Tensor] | None) -> Contents:
        tensors = _tensors_of(payload)
        self._check_signature(tensors.get(SIGNATURE))
        contents = self._gathered(tensors, like)
        self.check_all(_only_encoded(contents))
        return contents

    def _gathered(
        self, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor] | None
    ) -> Contents:
        contents = gather(tensors, self.compression_param_names)
        check_declared(contents, like)
        if like is not None or not self.lossless:
            for key in sorted(tensors):  # safetensors gives them in a random order.
                if not is_finite(tensors[key]):
                    raise PayloadError(f"{key!r} holds NaN or infinity.")
        return contents

    def _check_signature(self, signature: Tensor | None) -> None:
        expected, found = self._signature(), b""
        if signature is not None:
            if not isinstance(signature, Tensor) or signature.dtype != torch.uint8:
                raise PayloadError("The payload is corrupt: its signature is not bytes.")
            found = signature.flatten()[: len(expected) + 200].cpu().numpy().tobytes()
        if found != expected:
            maker, reader = (text.decode(errors="replace") or "dense" for text in (found, expected))
            raise PayloadError(f"The payload was made by the compressor {maker!r}, not {reader!r}.")

    def _rebuild(self, name: str, item: Tensor | Encoded, device: torch.device | None) -> Tensor:
        if isinstance(item, Tensor):
            return item.clone() if device is None else item.to(device, copy=True)
        # Copies, since `decode` may return a part itself.
        parts = {part: value.to(device, copy=True) for part, value in item.parts.items()}
        try:
            tensor = self.decode(parts, item.shape).to(device, item.dtype)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A user's `decode` need not have a `check` before it.
            raise PayloadError(f"The payload's {name!r} cannot be decoded: {error}") from error
        if tensor.shape != item.shape or not is_finite(tensor):
            raise PayloadError(
                f"The payload's {name!r} does not decode to a finite tensor "
                f"of shape {tuple(item.shape)}."
            )
        return tensor


def _sendable(name: str, tensor: Tensor) -> Tensor:
    if not (isinstance(name, str) and isinstance(tensor, Tensor)):
        raise InputError(f"Only named tensors can be compressed, and {name!r} is not one.")
    if SEPARATOR in name:
        raise InputError(f"The tensor name {name!r} holds {SEPARATOR!r}. Rename it.")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _tensors_of(payload: Source) -> Mapping[str, Tensor]:
    if isinstance(payload, Mapping):
        return payload
    if isinstance(payload, bytes | bytearray | memoryview):
        return from_bytes(bytes(payload))[0]
    if isinstance(payload, str | PathLike):
        return load_payload(payload)
    raise PayloadError(f"A payload is tensors, bytes or a path, not a {type(payload).__name__}.")


def _in_memory(state_dict: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if not isinstance(state_dict, Mapping):
        raise PayloadError(
            f"state_dict must be tensors by name, not a {type(state_dict).__name__}. "
            "Use decompress for bytes or a path."
        )
    return state_dict


def _only_encoded(contents: Contents) -> dict[str, Encoded]:
    return {name: item for name, item in contents.items() if isinstance(item, Encoded)}


COMPRESSORS: Registry[Compressor] = Registry("compressor", Compressor)
"""The compressors, by the names that the setting `compressor` takes."""
"""The compressors, by the names that the settings `compressor` and `downlink` take."""


def build_compressor(name: str, /, **options: Any) -> Compressor:
    """The compressor registered as `name`.

    Examples:
        >>> compressor = build_compressor("topk", ratio=0.5)
        >>> compressor.decompress(compressor.compress({"w": torch.tensor([1.0, -3.0])}))
        {'w': tensor([ 0., -3.])}
    """
    return COMPRESSORS.build(name, **options)
