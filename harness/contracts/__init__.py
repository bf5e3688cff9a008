"""What each seam promises, as checks to run on a component of your own.

Each raises an `AssertionError` that says which promise is broken, and takes a second or two.
"""

from .aggregator import check_aggregator
from .algorithm import check_algorithm
from .channel import check_compressor, check_defence
from .cohort import check_cohort
from .dataset import check_dataset
from .partition import check_partition
from .task import check_task

__all__ = [
    "check_aggregator",
    "check_algorithm",
    "check_cohort",
    "check_compressor",
    "check_dataset",
    "check_defence",
    "check_partition",
    "check_task",
]
