"""Run a federation's server on the engine that its config names."""

import logging

from ..core.devices import torch_threads
from ..core.errors import InputError
from ..core.registry import SettingError
from ..federation.config import FederationConfig
from ..federation.server import Server
from ..flower.quiet import logging_only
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
    # Flower warns of failed replies, which a run reports itself.
    with logging_only(logging.CRITICAL), torch_threads(config.threads):
        cohort_of(config).serve(server.federation, server.run)
