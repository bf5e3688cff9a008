"""A run's rounds as TensorBoard's scalars and histograms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from harness.core.errors import import_extra


def import_tensorboard() -> ModuleType:
    return import_extra("torch.utils.tensorboard", "tensorboard", "Logging to TensorBoard")


@contextmanager
def tensorboard_log(
    folder: Path, earlier: list[dict[str, Any]]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """It hides what is there and logs the `earlier` lines anew, since a kill can lose one."""

    def log(row: dict[str, Any]) -> None:
        for name, value in (row | row.get("client_metrics", {})).items():
            if isinstance(value, int | float) and name != "round":
                writer.add_scalar(name, value, row["round"])
        for name, scores in row.get("client_scores", {}).items():
            if known := [score for score in scores if score is not None]:
                writer.add_histogram(f"clients/{name}", np.array(known), row["round"])
        writer.flush()

    with import_tensorboard().SummaryWriter(folder / "tensorboard", purge_step=1) as writer:
        for row in earlier:
            log(row)
        yield log
