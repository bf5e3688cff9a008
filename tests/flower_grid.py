"""Any two Flower apps in this process, one client at a time, with no Ray to wait for."""

import itertools
from collections.abc import Iterable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run

from harness.flower.internals import CLIENT_RAISED, SERVER_NODE, server_identity

_RUN_ID = 1


def run_embedded(server_app: ServerApp, client_app: ClientApp, clients: int) -> None:
    """Run two Flower apps without Ray. Client `i` has the `partition-id` `i`."""
    with server_identity():
        context = Context(_RUN_ID, SERVER_NODE, {}, RecordDict(), {})
        server_app(EmbeddedGrid(client_app, clients), context)


class EmbeddedGrid(Grid):
    """A `Grid` that answers each message by calling the ClientApp."""

    def __init__(self, client_app: ClientApp, clients: int) -> None:
        self._app = client_app
        self._nodes = range(SERVER_NODE + 1, SERVER_NODE + 1 + clients)
        self._run = Run.create_empty(_RUN_ID)
        self._states: dict[int, RecordDict] = {}
        self._replies: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count(1))

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        delivered = {}
        for message in messages:
            key = next(self._message_ids)
            message.metadata.__dict__["_message_id"] = key
            delivered[key] = Message(metadata=message.metadata, content=_copied(message.content))
        for key, message in delivered.items():
            self._replies[key] = self._answer(message)
        return list(delivered)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        node_config = {"partition-id": self._nodes.index(node), "num-partitions": len(self._nodes)}
        state = _copied(self._states[node]) if node in self._states else RecordDict()
        context = Context(_RUN_ID, node, dict(node_config), state, {})
        try:
            reply = self._app(message, context)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            return Message(Error(CLIENT_RAISED, reason), reply_to=message)
        if context.state:
            self._states[node] = context.state
        else:
            self._states.pop(node, None)
        return reply


def _copied(records: RecordDict) -> RecordDict:
    """As between processes: a client may edit its message, and one that raises loses its edits."""
    return RecordDict({key: record.copy() for key, record in records.items()})
