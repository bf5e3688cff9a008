"""Calls and answers as Flower messages, between a ServerApp's grid and a ClientApp."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from ..channel.messages import Broadcast
from ..core.errors import RunError
from ..federation.calls import Answer, Call
from ..federation.client import Client
from ..flower.internals import CLIENT_RAISED
from ..flower.mod import partition_id
from ..flower.records import bytes_record, record_bytes, to_record, to_tensors

_REGISTRATION_SECONDS = 120
_MESSAGES_AT_ONCE = 64
_PARTS = ("weights", "extras", "statistics")


def client_app(find_client: Callable[[Context], Client]) -> ClientApp:
    """The app of every node. `find_client` gives the one that serves this process."""
    app = ClientApp()

    @app.query()
    def identify(message: Message, context: Context) -> Message:
        find_client(context)  # So that a worker that cannot load the data says so before round 1.
        content = RecordDict({"node": ConfigRecord({"client": partition_id(context)})})
        return Message(content, reply_to=message)

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        arrays = message.content.array_records
        broadcast = Broadcast(*(to_tensors(arrays[part]) for part in _PARTS))
        settings: dict[str, Any] = dict(message.content.config_records["call"])
        found = find_client(context)(Call(broadcast=broadcast, **settings))
        fields = {"examples": found.examples, "state": found.state, "error": found.error}
        content = RecordDict({"message": bytes_record(found.files), "answer": _config(fields)})
        content["metrics"] = _config(found.metrics)
        return Message(content, reply_to=message)

    return app


class GridExchange:
    """An `Exchange` with a grid's nodes, by client number, since node ids differ from run to run.

    It waits for all of them. Setting `stop` from another thread makes it give up waiting.
    """

    def __init__(self, grid: Grid, clients: int, stop: threading.Event | None = None) -> None:
        self._grid = grid
        self._stop = stop or threading.Event()
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while len(ids := list(grid.get_node_ids())) < clients and time.monotonic() < deadline:
            self._pause()
        if len(ids) != clients:
            raise RunError(
                f"The federation has {clients} clients, but Flower has {len(ids)} nodes."
            )
        self._nodes: dict[int, int] = {}
        for chunk in _chunks(ids, 8 * _MESSAGES_AT_ONCE):
            for reply in self._exchange([Message(RecordDict(), node, "query") for node in chunk]):
                if reply.has_error():
                    raise RunError(f"A worker could not start: {reply.error.reason}")
                self._nodes[cast(int, reply.content["node"]["client"])] = reply.metadata.src_node_id
        if sorted(self._nodes) != list(range(clients)):
            raise RunError(f"The nodes' partition-ids must be 0 to {clients - 1}, each once.")

    def __call__(self, calls: Iterable[Call]) -> Iterator[Answer]:
        for chunk in _chunks(calls, _MESSAGES_AT_ONCE):
            records = {
                broadcast: {part: to_record(getattr(broadcast, part)) for part in _PARTS}
                for broadcast in {call.broadcast for call in chunk}
            }
            messages = [self._message(call, records[call.broadcast]) for call in chunk]
            yield from map(_answer_in, self._exchange(messages))

    def _message(self, call: Call, records: dict[str, ArrayRecord]) -> Message:
        fields = {key: getattr(call, key) for key in ("kind", "client", "round", "state")}
        content = RecordDict({**records, "call": _config(fields)})
        return Message(content, self._nodes[call.client], "train")

    def _exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Each message's reply, in order. Any failure but a client's own exception ends the run."""
        ids = list(self._grid.push_messages(messages))
        if len(ids) != len(messages):
            raise RunError(f"Flower took only {len(ids)} of {len(messages)} messages.")
        replies: dict[str, Message] = {}
        while True:
            for reply in self._grid.pull_messages([key for key in ids if key not in replies]):
                # A dead Ray actor is never replaced, and would fail most later messages too.
                if reply.has_error() and reply.error.code != CLIENT_RAISED:
                    raise RunError(f"A worker died: {reply.error.reason}")
                replies[reply.metadata.reply_to_message_id] = reply
            if len(replies) == len(ids):
                return [replies[key] for key in ids]
            self._pause()

    def _pause(self) -> None:
        if self._stop.wait(0.05):
            raise RunError("The engine stopped before the run was over.")


def _answer_in(reply: Message) -> Answer:
    if reply.has_error():
        return Answer(error=str(reply.error.reason))
    configs: Any = reply.content.config_records
    files = record_bytes(reply.content.array_records["message"])
    return Answer(files, metrics=dict(configs["metrics"]), **configs["answer"])


def _config(fields: dict[str, Any]) -> ConfigRecord:
    return ConfigRecord({key: value for key, value in fields.items() if value is not None})


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk
