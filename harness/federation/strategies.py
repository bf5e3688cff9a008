"""What `strategy` can name: a client algorithm, or an aggregator for FedAvg's clients."""

from typing import Any

from ..aggregation.aggregator import AGGREGATORS, Aggregator
from ..algorithms.algorithm import ALGORITHMS, ClientAlgorithm
from ..core.registry import Registry
from ..flower.aggregator import from_object

Strategy = ClientAlgorithm | Aggregator
STRATEGIES: Registry[Any] = Registry(
    "strategy",
    Strategy,  # type: ignore[arg-type]
    from_object,
    includes=(ALGORITHMS, AGGREGATORS),
)
