"""The quarantine of requests that are suspected of killing workers."""

import asyncio
import time

from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import RemoteWorker

# Workers often go together, as with their node. A request that waits this out is in only one of the deaths.
SETTLE_SECONDS = 0.6
# A live worker reports more often than this.
REPORT_SECONDS = 0.3
# The kubelet restarts a container that has crashed at once, and then after 10 s, 20 s and 40 s.
RESTART_SECONDS = 45.0


class Quarantine:
    """A worker runs at most one suspect of this router, and one worker is kept free of suspects.

    So a further death shows which request is to blame, and costs the pool only a worker that it can spare.
    """

    def __init__(self, registry: WorkerRegistry) -> None:
        self._occupied: set[RemoteWorker] = set()
        self._registry = registry
        self._died_at = 0.0  # when a worker last died with a request

    def enter(self, workers: set[RemoteWorker]) -> None:
        self._occupied |= workers

    def leave(self, workers: set[RemoteWorker]) -> None:
        self._occupied -= workers

    async def settle(self) -> float:
        """Wait until workers have stopped dying. Those heard after the time returned have outlived that."""
        self._died_at = time.monotonic()
        while (rest := max(self._died_at, self._registry.lost_at) + SETTLE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(rest)
        return time.monotonic() - REPORT_SECONDS

    def allowed(self, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        """Which of a role's workers may take a suspect now."""
        free = [worker for worker in workers if worker not in self._occupied]
        return free if len(free) > 1 or (len(workers) == 1 and self._none_restarts()) else []

    def _none_restarts(self) -> bool:
        """A worker that a request has crashed is restarted. These went with their pods or their nodes."""
        return time.monotonic() - max(self._died_at, self._registry.loading_at) > RESTART_SECONDS
