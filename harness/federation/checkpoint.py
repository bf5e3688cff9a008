"""What a resume needs, in a folder that is consistent at every moment."""

import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meta import Params

from ..channel.payload import PayloadError, from_bytes
from ..core.errors import InputError
from ..core.storage import START_AGAIN, damaged, load_tensors, save_tensors, write_files

_LEDGER = "client_files"
_MOST_BYTES_HELD = 2**24


def read_server_state(folder: Path) -> tuple[Params, dict[str, Any]]:
    """Its tensors and header. Before the first round ends, there are none."""
    path = folder / "server.safetensors"
    if not path.exists():
        return {}, {"round": 0}
    tensors, header = load_tensors(path, "checkpoint", START_AGAIN)
    if type(header.get("round")) is not int or "unsaved" not in header:
        raise damaged(path, "its header is incomplete", START_AGAIN)
    return tensors, header


class Checkpoint:
    """The state after the last finished round. Opening it checks every file, and changes none.

    `server.safetensors` is written last. Its ledger has a row for each client: the round in the
    name of the client's file, or 0 if it has none, and that file's CRC-32.

    Attributes:
        notes: Further fields for the header of the next commit.
    """

    def __init__(self, folder: Path) -> None:
        self.server_file = folder / "server.safetensors"
        self._clients = folder / "clients"
        self.tensors, self.header = read_server_state(folder)
        if unsaved := self.header.get("unsaved"):
            raise InputError(
                f"This run cannot be resumed: its strategy's attribute {unsaved[0]!r} "
                "could not be stored. Keep a strategy's state in arrays, numbers and containers."
            )
        self.notes: dict[str, Any] = {}
        self._held: dict[Path, bytes] = {}
        self._superseded: list[Path] = []
        self._ledger = np.zeros((0, 2), dtype=np.uint32)
        if _LEDGER in self.tensors:
            self._ledger = self.tensors.pop(_LEDGER).numpy().view(np.uint32)
            for client in np.flatnonzero(self._ledger[:, 0]):
                self.client_state(int(client))
        else:
            self._enter_unlisted_files()

    def client_state(self, client: int) -> bytes | None:
        path = self._file(client)
        if path is None:
            return None
        if path in self._held:
            return self._held[path]
        if not path.exists():
            raise damaged(path, "it is missing", START_AGAIN)
        state = path.read_bytes()
        if zlib.crc32(state) != self._ledger[client, 1]:
            raise damaged(path, "its checksum does not match", START_AGAIN)
        return state

    def stage(self, client: int, server_round: int, state: bytes) -> None:
        """A client's new state. It goes to the disk soon, but counts only from the next commit."""
        self._superseded += filter(None, [self._file(client)])
        self._enter(client, server_round, state)
        self._held[self._path(client, server_round)] = state
        if sum(map(len, self._held.values())) > _MOST_BYTES_HELD or len(self._held) > 256:
            self._flush()

    def commit(self, tensors: Params, header: dict[str, Any]) -> None:
        """Finish the round `header["round"]`."""
        self._flush()
        save_tensors(
            self.server_file,
            "checkpoint",
            tensors | {_LEDGER: torch.from_numpy(self._ledger.view(np.int32))},
            header | self.notes | {"stateful_clients": int(np.count_nonzero(self._ledger[:, 0]))},
        )
        while self._superseded:
            self._superseded.pop().unlink()

    def remove_leftovers(self) -> None:
        """Delete the clients' files that an interrupted commit left."""
        for client, server_round in self._client_files():
            if (path := self._path(client, server_round)) != self._file(client):
                path.unlink()

    def _flush(self) -> None:
        write_files(self._held)
        self._held = {}

    def _enter_unlisted_files(self) -> None:
        """An older checkpoint has no ledger, but each client's state has a checksum of its own."""
        latest = {client: at for client, at in self._client_files() if at <= self.header["round"]}
        senders = np.flatnonzero(self.tensors.get("messages_sent", ())).tolist()
        if len(latest) < self.header.get("stateful_clients", len(senders) if latest else 0):
            client = min(set(senders) - latest.keys(), default="*")
            raise damaged(self._clients / f"{client}-*.safetensors", "it is missing", START_AGAIN)
        for client, server_round in latest.items():
            path = self._path(client, server_round)
            state = path.read_bytes()
            try:
                from_bytes(state)
            except PayloadError:
                raise damaged(path, "it is cut short or altered", START_AGAIN) from None
            self._enter(client, server_round, state)

    def _enter(self, client: int, server_round: int, state: bytes) -> None:
        if client >= len(self._ledger):
            self._ledger = np.pad(self._ledger, ((0, client + 1 - len(self._ledger)), (0, 0)))
        self._ledger[client] = server_round, zlib.crc32(state)

    def _client_files(self) -> list[tuple[int, int]]:
        """The client and the round of each, in order."""
        stems = (re.fullmatch(r"(\d+)-(\d+)", p.stem) for p in self._clients.glob("*.safetensors"))
        return sorted((int(stem[1]), int(stem[2])) for stem in stems if stem)

    def _file(self, client: int) -> Path | None:
        server_round = self._ledger[client, 0] if client < len(self._ledger) else 0
        return self._path(client, int(server_round)) if server_round else None

    def _path(self, client: int, server_round: int) -> Path:
        return self._clients / f"{client}-{server_round}.safetensors"
