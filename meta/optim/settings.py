"""An optimizer's settings: numbers, which are checked, or tensors, which can be learned."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Scalar = float | Tensor


def is_off(setting: Scalar) -> bool:
    """A tensor is never off, since its term has a gradient at 0 too."""
    return not isinstance(setting, Tensor) and setting == 0


def setting_for(name: str, label: str, setting: Any) -> Any:
    if type(setting) is float or not isinstance(setting, Mapping):  # The first test is quicker.
        return setting
    if name not in setting:
        raise KeyError(f"{label} is given by name, but has no entry for {name!r}.")
    return setting[name]


def require_range(label: str, setting: Any, below: float = math.inf) -> None:
    # A learned tensor may cross zero (Meta-SGD), and reading it would break vmap and tracing.
    for value in setting.values() if isinstance(setting, Mapping) else [setting]:
        if not isinstance(value, Tensor) and not 0 <= value < below:
            bound = "finite" if below == math.inf else f"below {below}"
            raise ValueError(f"{label} must be at least 0 and {bound}, not {value}.")


def require_positive(label: str, value: Scalar) -> None:
    if not isinstance(value, Tensor) and not 0 < value < math.inf:
        raise ValueError(f"{label} must be above 0 and finite, not {value}.")
