"""Run a federation's server on the engine that its config names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..core.devices import torch_threads
from ..core.errors import InputError
from ..core.registry import SettingError
from ..federation.config import FederationConfig
from ..federation.server import Server
from .cohort import COHORTS, Cohort


def cohort_of(config: FederationConfig) -> Cohort:
    try:
        cohort = COHORTS.build(config.engine)
    except InputError as error:
        raise SettingError("engine", str(error)) from None
    cohort.check(config)
    return cohort


def simulate(server: Server) -> None:
    config = server.federation.config
    with _quiet_flower(), torch_threads(config.threads):
        cohort_of(config).serve(server.federation, server.run)


@contextmanager
def _quiet_flower() -> Iterator[None]:
    """Its warnings are of failed replies, which a run reports itself."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
