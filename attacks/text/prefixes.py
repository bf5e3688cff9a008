"""What a causal model's sites would take, were one more token added to the start of a text."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .structure import Site, Structure

_VALUES_AT_ONCE = 2**22


class Prefixes:
    """Texts of one length, which grow together. This runs each of them whole, as any model can.

    Attributes:
        tokens: [prefixes, length]. At first there is one, which is empty.
    """

    def __init__(self, structure: Structure, sites: Sequence[Site]) -> None:
        self._structure, self._entries = structure, [site.entry for site in sites]
        self._width = max(site.probed.shape[-1] for site in sites)
        self.tokens = torch.zeros(1, 0, dtype=torch.int64)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def cost(self) -> int:
        """How many tokens the model runs on for one pair."""
        return self.length + 1

    @property
    def pairs_at_once(self) -> int:
        return max(1, 4 * _VALUES_AT_ONCE // (self._width * (self.length + 1)))

    def inputs(self, parents: Tensor, tokens: Tensor) -> list[Tensor]:
        """For each site, its input at `tokens[i]` when that follows the prefix `parents[i]`."""
        texts = torch.column_stack([self.tokens[parents], tokens])
        return [taken[:, -1] for taken in self._structure.inputs_for(self._entries, texts)]

    def attended(self, tokens: Tensor, matrix: Tensor) -> Tensor | None:
        """`|x @ matrix|` for the first site's input `x`, as [prefixes, tokens].

        None unless that is far cheaper than `inputs`.
        """
        return None

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """These pairs become the prefixes."""
        self.tokens = torch.column_stack([self.tokens[parents], tokens])


class CachedPrefixes(Prefixes):
    """Runs the new token alone, and answers the model's calls of attention from stored keys."""

    def __init__(self, structure: Structure, sites: Sequence[Site]) -> None:
        super().__init__(structure, sites)
        self._past: list[tuple[Tensor, Tensor]] = []
        self.starts_at_attention = False

    @property
    def cost(self) -> int:
        return 1

    def inputs(self, parents: Tensor, tokens: Tensor) -> list[Tensor]:
        return self._run(parents, tokens, self._entries)[0]

    def attended(self, tokens: Tensor, matrix: Tensor) -> Tensor | None:
        if not (self.starts_at_attention and self.length):
            return None
        _, calls = self._run(None, tokens, self._entries[:1])
        # The first attention's query, key and value depend on the token and its position alone.
        query, key, value = (part[:, :, 0].transpose(0, 1) for part in calls[0])
        by_head = matrix.view(len(value), -1, matrix.shape[1])
        own_logit, own_value = (query * key).sum(-1)[:, None], value @ by_head
        step, rows = max(1, _VALUES_AT_ONCE // (8 * own_logit.numel() * self.length)), []
        for keys, values in zip(*(part.split(step) for part in self._past[0]), strict=True):
            logits = torch.cat([keys @ query.mT, own_logit.expand(len(keys), -1, -1, -1)], 2)
            shares = logits.softmax(2)  # [prefixes, heads, length + 1, tokens]
            earlier = pad(values @ by_head, (0, 0, 0, 1)).flatten(1, 2)
            mixed = shares.flatten(1, 2).mT @ earlier
            mixed += torch.einsum("pht,htk->ptk", shares[:, :, -1], own_value)
            rows.append(mixed.norm(dim=-1))
        return torch.cat(rows)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        _, calls = self._run(parents, tokens, self._entries, until_attended=True)
        past = self._past or [(key[:1, :, :0], value[:1, :, :0]) for _, key, value in calls]
        self._past = [
            (torch.cat([keys[parents], key], 2), torch.cat([values[parents], value], 2))
            for (keys, values), (_, key, value) in zip(past, calls, strict=True)
        ]
        super().extend(parents, tokens)

    def _run(
        self,
        parents: Tensor | None,
        tokens: Tensor,
        entries: list[Any],
        until_attended: bool = False,
    ) -> tuple[list[Tensor], list[tuple[Tensor, Tensor, Tensor]]]:
        """The entries' inputs, and each attention's scaled query, its key and its value."""
        calls: list[tuple[Tensor, Tensor, Tensor]] = []

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            query = query * (scale or 1 / math.sqrt(query.shape[-1]))
            key, value = (
                t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value)
            )
            calls.append((query, key, value))
            if until_attended and len(calls) == len(self._past):
                raise _Attended
            if parents is None or not self._past:
                return value
            keys, values = (part[parents] for part in self._past[len(calls) - 1])
            logits = torch.cat([query @ keys.mT, (query * key).sum(-1, keepdim=True)], -1)
            shares = logits.softmax(-1)
            return shares[..., :-1] @ values + shares[..., -1:] * value

        def run() -> None:
            column = tokens[:, None]
            with _Attention(attend):
                self._structure.model(
                    input_ids=column,
                    attention_mask=torch.ones_like(column),
                    position_ids=torch.full_like(column, self.length),
                    use_cache=False,
                )

        taken: list[Tensor] = []
        with suppress(_Attended):
            taken = self._structure.inputs_of(entries, run)
        return [one.reshape(len(tokens), -1) for one in taken], calls


class _Attended(Exception):
    """Every key that is stored has been seen."""


class _Attention(TorchFunctionMode):
    def __init__(self, attend: Callable[[Tensor, Tensor, Tensor, float | None], Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            query, key, value = args[:3]
            # A model may fold the heads that share a key into the place of the tokens.
            unfolded = query.reshape(len(query), -1, 1, query.shape[-1])
            mixed = self._attend(unfolded, key, value, kwargs.get("scale"))
            return mixed.reshape(*query.shape[:-1], -1)
        return func(*args, **kwargs)


def prefixes_for(structure: Structure, sites: Sequence[Site]) -> Prefixes:
    """With a cache, if that gives what the model itself gives on a made-up text."""
    trial, first, text = CachedPrefixes(structure, sites), torch.zeros(1).long(), structure.probe[0]
    trial.starts_at_attention = True
    try:
        for token in text[:-1]:
            trial.extend(first, token[None])
        made = trial.inputs(first, text[-1:])
    except (TypeError, ValueError, RuntimeError, IndexError):
        return Prefixes(structure, sites)
    real = [site.probed[:1, -1] for site in sites]
    if any((own - one).norm() > 1e-4 * one.norm() for own, one in zip(made, real, strict=True)):
        return Prefixes(structure, sites)
    prefixes = CachedPrefixes(structure, sites)
    with suppress(RuntimeError, IndexError):
        along = trial.attended(text[-1:], real[0].T / real[0].square().sum())
        prefixes.starts_at_attention = along is not None and abs(float(along) - 1) < 1e-4
    return prefixes
