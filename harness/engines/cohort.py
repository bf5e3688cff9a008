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
    """Answers the server's calls. It decides where and when clients run, and never the result."""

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


@COHORTS.register("sequential")
class Sequential(Cohort):
    """In this process, one client at a time."""
