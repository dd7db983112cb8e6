"""A shard's part in a backup.

Only the outbox carries work between shards. A client pauses every outbox, opens a snapshot of every shard, and then
resumes them. So a spawned run is in a snapshot only if the turn that spawned it is, and a message is recorded as
forwarded only if its run is in a snapshot. Turns continue throughout.
"""

import asyncio
import math

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import JournalSnapshot
from raybus.actors.protocol import wire

_PAUSE_TIMEOUT_SECONDS = 5
"""The longest pause of the outbox, if the client or another shard stops responding."""
_IDLE_TIMEOUT_SECONDS = 120
"""The snapshot is closed if the client sends no request for this long."""


class BackupHandler:
    """Serves one backup at a time. It ends with its client's connection, so a resent request is never applied twice."""

    def __init__(self, context: BrokerContext) -> None:
        self._context = context
        self._owner: tuple[PeerState, str] | None = None
        self._snapshot: JournalSnapshot | None = None
        self.outbox_resumed = asyncio.Event()
        """While this is clear, the outbox relay must neither start a run nor report one as started."""
        self.outbox_resumed.set()
        self.next_due = math.inf
        """The UTC time at which to call `end_backup`."""

    def handle_request(self, peer: PeerState, request: wire.AdvanceBackup) -> bytes | None:
        """Execute `request.phase`. Raises `JournalError` if this backup was interrupted or another is in progress."""
        owner = (peer, request.token)
        if request.phase == "end":
            if self._owner == owner:
                self.end_backup()
        elif request.phase == "pause":
            if self._owner is not None and self._owner[1] != request.token:
                raise JournalError("Another backup of this app is in progress. Try again when it has finished.")
            self.end_backup()
            self._owner, self.next_due = owner, self._context.now + _PAUSE_TIMEOUT_SECONDS
            self.outbox_resumed.clear()
        elif self._owner != owner:
            raise JournalError(
                "The backup was interrupted by a broker's restart, a lost connection or a timeout. Create it again."
            )
        elif request.phase == "open":
            self._snapshot = self._snapshot or self._context.journal.open_snapshot()
        else:
            self.outbox_resumed.set()
            self.next_due = self._context.now + _IDLE_TIMEOUT_SECONDS
            if request.phase == "read" and self._snapshot is not None:
                return self._snapshot.read_chunk()
        return None

    def on_disconnect(self, peer: PeerState) -> None:
        """End the backup of `peer`, if it has one."""
        if self._owner is not None and self._owner[0] is peer:
            self.end_backup()

    def end_backup(self) -> None:
        """Close the snapshot and resume the outbox."""
        if self._snapshot is not None:
            self._snapshot.close()
        self._owner, self._snapshot, self.next_due = None, None, math.inf
        self.outbox_resumed.set()
