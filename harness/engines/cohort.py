"""The seam for how a round's clients run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import ClassVar

from ..core.registry import Component, Registry
from ..federation.calls import Answer, Call, Exchange
from ..federation.client import Client
from ..federation.config import FederationConfig
from ..federation.federation import Federation


class Cohort(Component):
    """The base class of engines, which decide where and when clients run, and never the result.

    The server makes a call for each sampled client, and the cohort returns the answers in the same
    order. Override `run` to schedule them in this process, or `serve` where clients live elsewhere.
    Register the class in `COHORTS`, and name it in the setting `engine`.
    """

    default_threads: ClassVar[int | None] = None
    """For each client, where the settings name none. None leaves it to torch."""

    def run(self, client: Client, calls: Iterable[Call]) -> Iterator[Answer]:
        """An answer to each call, in their order. `client` answers any of them, one at a time."""
        return map(client, calls)

    def serve(self, federation: Federation, server: Callable[[Exchange], None]) -> None:
        """Run `server` to its end. Override this where clients live outside this process."""
        server(partial(self.run, Client(federation)))

    def check(self, config: FederationConfig) -> None:
        """Raise before anything is written, if this cannot run the federation."""


COHORTS: Registry[Cohort] = Registry("engine", Cohort, built_in="harness.engines.built_in")
"""The ways to execute clients, by the names that the setting `engine` takes."""


@COHORTS.register("sequential")
class Sequential(Cohort):
    """In this process, one client at a time."""
