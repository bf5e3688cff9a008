"""What several defences ask of the data."""

from torch import Tensor

from ...core.errors import InputError
from ...modalities.inputs import Inputs


def require_numbers(inputs: Inputs, why: str) -> None:
    example = inputs.placeholder(1)
    if not (isinstance(example, Tensor) and example.is_floating_point()):
        raise InputError(
            f"defences: {why}, so it needs images or rows of numbers, not {inputs.noun}s."
        )
