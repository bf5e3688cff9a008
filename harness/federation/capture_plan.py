"""Which messages a captured client makes. It is known, and checked, before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from ..channel.messages import Broadcast, joined
from ..core.errors import InputError
from ..core.randomness import borrowed_global_generators, numpy_stream
from ..core.registry import SettingError
from ..observation.sums import check_summable
from ..training.defended import idle_defences
from .config import Capture, ProbeSize
from .federation import Federation
from .side_messages import crafted_broadcast
from .trial import fewest_examples


@dataclass(frozen=True)
class Variant:
    """How a saved message differs from the one that arrived, if it does.

    Attributes:
        probe: How many examples it is made from. None means those that the client trained on.
        crafted: Whether it answers crafted weights.
    """

    probe: ProbeSize | None = None
    crafted: bool = False

    @property
    def is_side_message(self) -> bool:
        return self.probe is not None or self.crafted

    def count(self, federation: Federation, client: int) -> int:
        """How many examples the client makes it from."""
        held = federation.training_count(client)
        if self.probe is None:
            return min(held, federation.most_examples)
        return self.probe if isinstance(self.probe, int) else held

    @property
    def suffix(self) -> str:
        """What ends the name of its files."""
        size = f"{self.probe:04}" if isinstance(self.probe, int) else self.probe
        return (f"-probe-{size}" if size else "") + ("-crafted" if self.crafted else "")


def planned(federation: Federation, server_round: int) -> dict[Variant, set[int]]:
    """Each variant that a round saves, and the clients that make it."""
    capture, captured = federation.config.capture, federation.participation.captured(server_round)
    makers: dict[ProbeSize | None, set[int]] = {} if capture.only_probes else {None: set(captured)}
    if sizes := [size for size in capture.probes if isinstance(size, int)]:
        largest = {client: federation.split(client)[0].largest_sample() for client in captured}
        makers |= {size: {c for c in captured if largest[c] >= size} for size in sizes}
    if "all" in capture.probes:
        new = {c for c in captured if not _arrives_whole(federation, c, server_round)}
        makers["all"] = set(captured) if capture.only_probes or (capture.sum and new) else new
    answers_crafted = (False, True) if capture.server == "crafted" else (False,)
    return {
        Variant(size, crafted): clients
        for crafted, (size, clients) in product(answers_crafted, makers.items())
        if len(clients) >= fewest_clients(capture)
    }


def fewest_clients(capture: Capture) -> int:
    """Behind one saved message. A sum of one would be that client's own."""
    return 2 if capture.sum else 1


@borrowed_global_generators(0)
def check_capture(federation: Federation) -> list[str]:
    """Refuse a capture that cannot work, and return sentences on probes that fall short."""
    capture = federation.config.capture
    if capture.sum or capture.server == "crafted":
        server = federation.initial_server_state()
        if capture.sum:
            with _blamed_on("capture.sum"):
                check_summable(federation.channel, joined(server.weights, server.extras))
                examples = federation.draw(int(federation.active[0]), 1)
                examples.joined([examples])
        if capture.server == "crafted":
            with _blamed_on("capture.server"):
                honest = Broadcast(server.weights, server.extras)
                crafted_broadcast(federation, honest, 1, federation.most_examples)
    if not capture.probes:
        return []
    _check_smallest_probe(federation)
    plans = {number: planned(federation, number) for number in sorted(set(capture.rounds))}
    notes = [note for size in capture.probes for note in _left_out(federation, plans, size)]
    for size in (size for size in capture.probes if isinstance(size, int)):
        idle = idle_defences(federation.config.defences, federation.training.largest_batch(size))
        notes += [f"In the probe of {size:,}: {sentence}" for sentence in idle]
    return notes


def _arrives_whole(federation: Federation, client: int, server_round: int) -> bool:
    """Whether a probe of all its examples would repeat the client's real message."""
    config, count = federation.config, federation.training_count(client)
    carries_over = server_round > 1 and (config.error_feedback or config.keep_optimizer_state)
    return count <= (config.max_examples or count) and not carries_over


def _check_smallest_probe(federation: Federation) -> None:
    size = federation.config.capture.probes[0]
    one = federation.split(int(federation.active[0]))[0].sample(1, numpy_stream(0, "trial"))
    fewest = fewest_examples(federation.new_model(), one.to(federation.device))
    least = fewest * federation.training.rule.parts
    if fewest > 1 and isinstance(size, int) and size < least:
        raise SettingError(
            "capture.probes",
            f"this model cannot train on one example, as BatchNorm cannot, so a probe needs at "
            f"least {least}, not {size}. Raise that size, or use GroupNorm.",
        )


def _left_out(
    federation: Federation, plans: dict[int, dict[Variant, set[int]]], size: ProbeSize
) -> Iterator[str]:
    missing = [
        (number, client)
        for number, plan in plans.items()
        for client in federation.participation.captured(number)
        if client not in plan.get(Variant(size), ())
    ]
    if not missing:
        return
    number, client = missing[0]
    others = f", and {len(missing) - 1:,} more" if len(missing) > 1 else ""
    who = f"client {client} in round {number}{others}"
    if size == "all":
        yield f'The probe "all" is left out where it would repeat the real message: {who}.'
        return
    if not any(Variant(size) in plan for plan in plans.values()):
        captured = {client for _, client in missing}
        most = max(federation.split(client)[0].largest_sample() for client in captured)
        raise SettingError(
            "capture.probes",
            f"too few of the captured clients can make a probe of {size:,} "
            f'{federation.data.inputs.noun}s. The largest can make one of {most:,}. Use "all" for '
            "a whole client.",
        )
    yield f"The probe of {size:,} is left out where clients hold too few for it: {who}."


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise SettingError(key, str(error)) from None
