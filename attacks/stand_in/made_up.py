"""A small made-up client, on which to try what needs a real batch or a real update."""

from collections.abc import Sequence
from contextlib import suppress
from functools import singledispatch

import torch
from torch import Tensor

from harness.channel.defences import Defence
from harness.core.devices import on_cpu
from harness.core.randomness import borrowed_global_generators, torch_stream
from harness.modalities.examples import Examples
from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.graphs.inputs import GraphInput
from harness.modalities.inputs import Inputs
from harness.modalities.text.examples import TextExamples, next_tokens
from harness.modalities.text.inputs import TextInput
from harness.models.copying import copy_model
from harness.observation import Observation
from meta import Params

from ..layers.domain import domain_of

_COUNT = 4
_LENGTH, _TOKENS_OF_ANY_VOCABULARY = 6, 4


@singledispatch
def _values(inputs: Inputs, like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(_COUNT, *inputs.example_shape, generator=generator).to(like)


@_values.register
def _(inputs: TextInput, like: Tensor, generator: torch.Generator) -> Tensor:
    shape = _COUNT, min(inputs.max_length or _LENGTH, _LENGTH)
    tokens = inputs.vocabulary or _TOKENS_OF_ANY_VOCABULARY
    return torch.randint(tokens, shape, generator=generator).to(like.device)


@singledispatch
def _examples(inputs: Inputs, values: Tensor, targets: Tensor) -> Examples:
    return domain_of(inputs.with_count(len(values))).examples(values, targets)


@_examples.register
def _(inputs: GraphInput, values: Tensor, targets: Tensor) -> Examples:
    ring = inputs.placeholder(len(values)).edge_index
    return GraphExamples.of(values, ring.to(values.device), targets)


@_examples.register
def _(inputs: TextInput, values: Tensor, targets: Tensor) -> Examples:
    return TextExamples(values, targets)


@torch.no_grad()
def made_up_examples(seen: Observation) -> Examples | None:
    """Random values, with classes, tokens or real numbers as targets, as the loss accepts."""
    model, generator = copy_model(seen.model), torch_stream(0, "made-up examples")
    like = next(model.parameters())
    with suppress(Exception), borrowed_global_generators(0):
        values = _values(seen.inputs, like, generator)
        classes = torch.arange(_COUNT, device=like.device) % 2
        outputs = model(_examples(seen.inputs, values, classes).batch()[0])
        for targets in [classes] if values.is_floating_point() else [classes, next_tokens(values)]:
            with suppress(Exception):  # A loss may raise anything at targets of the wrong kind.
                examples = _examples(seen.inputs, values, targets)
                seen.loss_fn(outputs, examples.batch()[1])
                return examples
        return _examples(seen.inputs, values, (outputs > outputs.median()).to(like))
    return None


def made_up_update(seen: Observation, defences: Sequence[Defence]) -> Params | None:
    """What that client would have made of its examples, as far as the end of `defences`."""
    with suppress(Exception), borrowed_global_generators(0):
        if (examples := made_up_examples(seen)) is not None:
            update = seen.replay(examples, model=copy_model(seen.model))
            for defence in defences:
                update = on_cpu(defence.apply)(update, torch_stream(0, "made-up update"))
            return update
    return None
