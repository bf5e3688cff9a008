"""What each linear layer of a language model takes, found by running it.

Two made-up texts differ in one token. A layer whose input differs at that token alone is *local*:
it takes a function of one token and its position. Any other comes after attention. Layers that
take the same tensor form one *site*. A layer that takes only what another one gave, as LoRA's B
does, belongs to that one's site.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.models.copying import copy_model
from harness.observation import Observation
from harness.pretrained.calling import transformer_in

from ..replay import check_replayable

MAX_POSITIONS = 2048
_PROBE_LENGTH, _CHANGED = 4, 2


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer whose weight the update covers.

    Attributes:
        name: Of its weight.
        is_transposed: The weight is [inputs, outputs], as in GPT-2's `Conv1D`.
        lift: The layer takes `x @ lift`, where `x` is its site's input. None if it takes `x`.
    """

    name: str
    module: Any
    is_transposed: bool
    lift: Tensor | None = None

    def by_input(self, weight: Tensor) -> Tensor:
        """A weight or its gradient, as [inputs, outputs]."""
        return weight if self.is_transposed else weight.T


@dataclass(frozen=True, eq=False)
class Site:
    """The input of `entry`, which all of `layers` read.

    Attributes:
        probed: What it was on the made-up texts: [texts, tokens, width], or [texts, 1, width]
            after pooling.
    """

    entry: nn.Module
    probed: Tensor
    layers: list[Layer] = field(default_factory=list)

    @property
    def changes(self) -> list[bool]:
        one, other = self.probed
        return ((one - other).norm(dim=1) > 1e-5 * one.norm(dim=1)).tolist()

    @property
    def is_pooled(self) -> bool:
        return self.probed.shape[1] == 1

    @property
    def is_local(self) -> bool:
        return not self.is_pooled and sum(self.changes) == 1


@dataclass(frozen=True, eq=False)
class Call:
    module: Any
    input: Tensor
    output: Tensor


class StopModelError(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class Structure:
    """A float32 copy of the client's model on the CPU, without dropout, and its sites.

    Attributes:
        probe: The made-up texts.
        calls: Of each module that has no children, on them.
        logits: The model's answer to them.
        table: The embedding that takes the tokens.
        table_name: The name of its weight.
        sites: In the order in which the model reaches them.
        is_causal: No token's features depend on later tokens.
    """

    def __init__(self, observation: Observation) -> None:
        check_replayable(observation.model)
        self.model = _working_copy(observation.model)
        self.config = getattr(transformer_in(self.model), "config", None)
        self._names: dict[Tensor, str] = {w: name for name, w in self.model.named_parameters()}
        self.probe = self._made_up_texts(getattr(observation.inputs, "vocabulary", None))
        self.calls, self.logits = self._trace()
        self.table = self._token_table()
        self.table_name = self._names.get(self.table.weight)
        self.sites = self._sites(set(observation.update))
        by_token = [site for site in self.sites if not site.is_pooled]
        self.is_causal = not any(any(site.changes[:_CHANGED]) for site in by_token)
        self.longest = self._longest(getattr(observation.inputs, "max_length", None))

    @property
    def vocabulary(self) -> int:
        return self.table.num_embeddings

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model scores the whole vocabulary at each token."""
        logits = self.logits
        return isinstance(logits, Tensor) and logits.shape[1:] == (_PROBE_LENGTH, self.vocabulary)

    def name_of(self, weight: Tensor) -> str | None:
        return self._names.get(weight)

    def inputs_of(self, modules: Sequence[nn.Module], run: Callable[[], object]) -> list[Tensor]:
        """What each module takes during `run`, which is stopped once all have been reached."""
        taken: dict[nn.Module, Tensor] = {}

        def record(module: nn.Module, args: Any) -> None:
            taken.setdefault(module, args[0])
            if len(taken) == len(set(modules)):
                raise StopModelError

        with ExitStack() as hooks, suppress(StopModelError):
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(record))
            run()
        return [taken[module] for module in modules]

    def inputs_for(self, modules: Sequence[nn.Module], tokens: Tensor) -> list[Tensor]:
        """The same for these texts, each as [texts, tokens, width]."""
        taken = self.inputs_of(modules, lambda: self.model(tokens))
        return [one.reshape(*tokens.shape, -1) for one in taken]

    def _made_up_texts(self, vocabulary: int | None) -> Tensor:
        sizes = [m.num_embeddings for m in self.model.modules() if isinstance(m, nn.Embedding)]
        if not sizes:
            raise InputError("Text attacks need a model that looks up tokens in an nn.Embedding.")
        size = vocabulary or getattr(self.config, "vocab_size", None) or min(sizes)
        # From the middle of the vocabulary, as the special tokens lie at its ends.
        probe = (size // 2 + torch.arange(_PROBE_LENGTH)).repeat(2, 1)
        probe[1, _CHANGED] += _PROBE_LENGTH + 1
        return probe % size

    def _trace(self) -> tuple[list[Call], Any]:
        leaves = [module for module in self.model.modules() if not any(module.children())]
        with recording(leaves, copies=True) as calls:
            return calls, self.model(self.probe)

    def _token_table(self) -> nn.Embedding:
        for call in self.calls:
            if isinstance(call.module, nn.Embedding) and call.input.equal(self.probe):
                return call.module
        raise InputError("No nn.Embedding of this model takes the tokens themselves.")

    def _sites(self, covered: set[str]) -> list[Site]:
        sites: list[Site] = []
        factors: list[tuple[Site, Tensor, Tensor]] = []
        modules = [call.module for call in self.calls]
        for call in self.calls:
            is_transposed = _orientation(call)
            if is_transposed is None or modules.count(call.module) > 1:
                continue
            taken = _by_token(call.input)
            if taken is None:
                continue
            site, lift = next(((s, m) for s, m, gave in factors if gave.equal(taken)), (None, None))
            site = site or next((known for known in sites if known.probed.equal(taken)), None)
            if site is None:
                sites.append(site := Site(call.module, taken))
            weight = call.module.weight
            layer = Layer(self._names.get(weight, ""), call.module, is_transposed, lift)
            if layer.name in covered:
                site.layers.append(layer)
            if lift is None and getattr(call.module, "bias", None) is None:
                factors.append(
                    (site, layer.by_input(weight), call.output.view(*taken.shape[:2], -1))
                )
        return sites

    def _longest(self, stated: int | None) -> int:
        """The most tokens that a text can have had: a table of positions refuses more."""
        reached = self.sites[0].entry if self.sites else self.table

        def runs(length: int) -> bool:
            with suppress(IndexError, RuntimeError, ValueError, AssertionError):
                return bool(self.inputs_for([reached], self.probe[0, 0].expand(1, length)))
            return False

        trained_on = getattr(self.config, "max_position_embeddings", None)
        most = min(stated or trained_on or MAX_POSITIONS, MAX_POSITIONS)
        if runs(most):
            return most
        fits = 1
        while most - fits > 1:
            middle = (fits + most) // 2
            fits, most = (middle, most) if runs(middle) else (fits, middle)
        return fits


@contextmanager
def recording(modules: Sequence[nn.Module], copies: bool = False) -> Iterator[list[Call]]:
    """The calls of these modules. `copies` guards against later changes in place."""
    calls: list[Call] = []

    def record(module: nn.Module, args: Any, output: Any) -> None:
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            pair = (t.clone() if copies else t for t in (args[0], output))
            calls.append(Call(module, *pair))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        yield calls


@contextmanager
def differentiable(weights: Sequence[Tensor]) -> Iterator[None]:
    """Autograd records only what follows these weights."""
    try:
        for weight in weights:
            weight.requires_grad_()
        with torch.enable_grad():
            yield
    finally:
        for weight in weights:
            weight.requires_grad_(False)


def _working_copy(model: nn.Module) -> nn.Module:
    model = copy_model(model).eval()
    # New parameters, since a frozen base may be shared with the model that was copied.
    own = {
        weight: nn.Parameter(_as_float32(weight.detach()), requires_grad=False)
        for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, own[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _as_float32(buffer))
    transformer = transformer_in(model)
    if getattr(transformer, "_supports_sdpa", False):
        transformer.set_attn_implementation("sdpa")  # The one whose keys can be cached.
    return model


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _orientation(call: Call) -> bool | None:
    """Whether a linear layer's weight is [inputs, outputs]. None for any other module."""
    weight, bias = getattr(call.module, "weight", None), getattr(call.module, "bias", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2 or not call.input.is_floating_point():
        return None
    taken, gave = (t.reshape(-1, t.shape[-1])[-1] for t in (call.input, call.output))
    for is_transposed, matrix in ((False, weight.T), (True, weight)):
        if matrix.shape == (len(taken), len(gave)):
            made = taken @ matrix + (0 if bias is None else bias)
            if (made - gave).norm() <= 1e-3 * gave.norm():
                return is_transposed
    return None


def _by_token(taken: Tensor) -> Tensor | None:
    rows = taken.numel() // taken.shape[-1]
    if taken.shape[:2] == (_PROBE_LENGTH, 2):
        return None  # Tokens before texts.
    return taken.reshape(2, rows // 2, -1) if rows in (2, 2 * _PROBE_LENGTH) else None
