"""How a batch's inputs reach a model: whole, as keywords or as positions."""

import inspect
import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from .forward import functional_forward
from .params import Params

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MAPPINGS = {"dict", "Dict", "Mapping", "MutableMapping", "OrderedDict", "BatchEncoding"}


def forward_on(
    model: nn.Module, params: Mapping[str, Tensor], inputs: Any, buffers: Params | None = None
) -> Any:
    """`functional_forward` on a batch's inputs, which are unpacked if the model asks for that."""
    if not is_unpacked(model, inputs):
        try:
            return functional_forward(model, params, inputs, buffers=buffers)
        except (TypeError, AttributeError) as error:
            if isinstance(inputs, Mapping | tuple | list):
                error.add_note(
                    f"The model got the {type(inputs).__name__} of inputs as one argument. To fill "
                    "several arguments, give a dict whose keys all name parameters of forward()."
                )
            raise
    if not isinstance(inputs, Mapping):
        return functional_forward(model, params, *inputs, buffers=buffers)
    if "buffers" in inputs:
        raise ValueError("An input cannot be named 'buffers'. Give the inputs as a tuple.")
    try:
        return functional_forward(model, params, buffers=buffers, **inputs)
    except (TypeError, AttributeError, IndexError) as error:
        error.add_note(
            f"The model got the inputs {list(inputs)} as keywords. To get them as one argument, "
            "annotate the first parameter of forward() as a dict."
        )
        raise


def is_unpacked(model: nn.Module, inputs: Any) -> bool:
    """Whether the model is called as `model(**inputs)` or `model(*inputs)`.

    A forward that can take the container as its one argument gets it whole, unless the keys are
    the names of its several parameters, or it declares that it takes a tensor first. One that
    declares that it takes a dict first gets a dict whole, whatever the keys.
    """
    if not isinstance(inputs, Mapping | tuple | list) or (signature := _signature(model)) is None:
        return False
    if not _accepts(signature, inputs):
        return True
    parameters = signature.parameters
    if len(parameters) == 1:
        return False
    first = next(iter(parameters.values()))
    if isinstance(inputs, Mapping):
        takes_mapping = first.kind in _POSITIONAL and _words_in(first.annotation) & _MAPPINGS
        if takes_mapping and not isinstance(inputs.get(first.name), Mapping):
            return False
        names_one = any(p.name in inputs for p in parameters.values() if p.kind not in _VARIADIC)
        all_words = all(isinstance(key, str) for key in inputs)
        return names_one and all_words and _accepts(signature, **inputs)
    return (
        first.kind in _POSITIONAL and _is_tensor(first.annotation) and _accepts(signature, *inputs)
    )


def _signature(model: nn.Module) -> inspect.Signature | None:
    """That of `forward`, seen through wrappers that pass everything on, such as peft's."""
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # TorchScript has none.
        return None
    children = list(model.children())
    passes_on = tuple(p.kind for p in signature.parameters.values()) == _VARIADIC
    return _signature(children[0]) if passes_on and len(children) == 1 else signature


def _accepts(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _words_in(annotation: Any) -> set[str]:
    """An annotation may be a string, so it is read as text."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return set(re.findall(r"\w+", text))


def _is_tensor(annotation: Any) -> bool:
    """Whether it allows only tensors and None."""
    words = _words_in(annotation) - {"torch", "typing", "Optional", "Union", "None"}
    return bool(words) and all(
        re.fullmatch(r"(Float|Double|Long|Int|Bool)?Tensor", w) for w in words
    )
