"""A decode worker as a prefill worker that reads from it sees it."""

import logging
from collections.abc import Callable, Sequence
from math import inf

from baton_runtime.kv_transfer.peers import Connected, Peer
from baton_runtime.kv_transfer.plan import LayoutMismatch
from baton_runtime.kv_transfer.replica_staging import RemoteLayout, ReplicaStaging
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import Failure
from baton_runtime.protocol.worker_info import RankInfo

log = logging.getLogger(__name__)

# After a failure, requests compute for so long without trying it. The pause doubles until a load succeeds.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 15.0, 960.0


class DecodePeer:
    """Its ranks are opened when they are first needed. Messages use the connection that it has made.

    `close` leaves that connection alone, since the handoffs to the decode worker may still work.
    """

    remote: RemoteLayout  # while it is open, or being opened

    def __init__(
        self, connection: Peer, ranks: Sequence[RankInfo], staging: ReplicaStaging, clock: Callable[[], float]
    ) -> None:
        self._connection, self._ranks, self._staging, self._clock = connection, ranks, staging, clock
        self._is_open = False
        self._waiting: list[Connected] = []  # for its ranks to be opened
        self._paused_until, self._pause = -inf, FIRST_PAUSE_SECONDS

    @property
    def is_usable(self) -> bool:
        return self._clock() >= self._paused_until

    def send(self, message: Message) -> None:
        self._connection.send(message)

    def connect(self, done: Connected) -> None:
        if self._is_open:
            done(self)
        elif not self.is_usable:
            done(Failure("handoff", "its ranks cannot be read"))
        else:
            self._waiting.append(done)
            if len(self._waiting) == 1:
                self._open()

    def record_success(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS

    def close(self, reason: str) -> None:
        if self.is_usable:
            log.warning(
                "for %g s, what a decode worker has cached is computed again: %s", self._pause, reason
            )
            self._paused_until = self._clock() + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        self._let_go()

    def forget(self) -> None:
        """Its connection has closed."""
        self._paused_until = inf
        self._let_go()

    def _open(self) -> None:
        try:
            self.remote = self._staging.open(self._ranks, self._opened)
        except LayoutMismatch as error:
            self.close(str(error))
            self._answer(Failure("mismatch", str(error)))

    def _opened(self, error: str | None) -> None:
        self._is_open = True
        if error or not self.is_usable:
            self.close(error := error or "the connection was lost")
        self._answer(Failure("handoff", error) if error else self)

    def _answer(self, result: "DecodePeer | Failure") -> None:
        waiting, self._waiting = self._waiting, []
        for done in waiting:
            done(result)

    def _let_go(self) -> None:
        if self._is_open:
            self._is_open = False
            self._staging.close(self.remote)
