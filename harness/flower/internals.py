"""Every use of Flower beyond its public API. pyproject.toml bounds the version for these."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Error, Message, RecordDict
from flwr.common import Code
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.compat.common.recorddict_compat import fitins_to_recorddict as fitins_to_recorddict
from flwr.compat.common.recorddict_compat import fitres_to_recorddict as fitres_to_recorddict
from flwr.compat.common.recorddict_compat import recorddict_to_fitres as recorddict_to_fitres
from flwr.supercore.task_identity import TaskIdentity

CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
SERVER_NODE = SUPERLINK_NODE_ID
LEGACY_STATUS = "fitres.status"


@contextmanager
def server_identity() -> Iterator[None]:
    """Outside Flower's own runtime, `Message()` raises until it is told which run it serves."""
    before = TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id
    if None not in before:
        yield
        return
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, SERVER_NODE
    try:
        yield
    finally:
        TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id = before


def as_failure(reply: Message, reason: str) -> Message:
    """The same reply, as if its client had raised."""
    return Message(error=Error(CLIENT_RAISED, reason), metadata=reply.metadata)  # type: ignore[call-overload]


def has_failed_status(content: RecordDict) -> bool:
    """A legacy client may report a failure in a reply that is otherwise normal."""
    status = content.config_records.get(LEGACY_STATUS)
    return status is not None and status["code"] != Code.OK.value
