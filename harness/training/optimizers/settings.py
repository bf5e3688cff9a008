"""The settings that any optimizer may take."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ...core.registry import Component

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Component):
    optimizer: str = "sgd"
    learning_rate: NonNegativeFloat = 0.1
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: Beta | None = None
    adam_beta2: Beta | None = None
    adam_epsilon: PositiveFloat | None = None
    sgd_momentum: Beta = 0.0
