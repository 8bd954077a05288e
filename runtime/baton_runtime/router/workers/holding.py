"""The queue in which requests are held while a service scales from zero."""

import asyncio
import time
from contextlib import suppress

from baton_runtime.api.errors import overloaded, unavailable
from baton_runtime.router.workers.admission import AdmissionControl
from baton_runtime.router.workers.demand import DemandCounters
from baton_runtime.router.workers.pools import WorkerPools
from baton_runtime.router.workers.registry import WorkerRegistry

# Capacity can come free with no report to announce it.
RECHECK_SECONDS = 0.25


class HoldQueue:
    """With a `timeout` above 0, the autoscaler starts workers when `demand` shows a held request."""

    def __init__(
        self,
        registry: WorkerRegistry,
        pools: WorkerPools,
        admission: AdmissionControl,
        demand: DemandCounters,
        timeout: float,
    ) -> None:
        self.timeout = timeout
        self._registry, self._pools, self._admission, self._demand = registry, pools, admission, demand
        self._first_in_line = asyncio.Lock()  # it is fair, so held requests go on in order of arrival
        self._length = 0

    def can_scale_from_zero(self) -> bool:
        """Whether starting a worker would make a pool. It would not if both roles run and cannot pair."""
        roles = {worker.info.role for worker in self._pools.ready_workers()}
        return self.timeout > 0 and roles != {"prefill", "decode"}

    async def hold_if_needed(self, body_bytes: int) -> float | None:
        """Returns for how long the request was held, or None if it was not.

        Admit it with no wait in between, since the next in line goes by the capacity that is left.
        """
        if self._pools.serving():
            if self._length and self._admission.free_capacity() <= self._length:
                raise overloaded("the workers' capacity is kept for requests that waited for them to start")
            return None
        if not self.can_scale_from_zero():
            return None
        if not self._demand.can_hold(body_bytes):
            raise overloaded("the service is starting, and too many requests wait for it")
        self._length += 1
        began = time.monotonic()
        try:
            with self._demand.holding(body_bytes), suppress(TimeoutError):
                async with asyncio.timeout(self.timeout), self._first_in_line:
                    while self._must_wait():
                        await self._registry.next_report(RECHECK_SECONDS)
                    return time.monotonic() - began
        finally:
            self._length -= 1
        full = bool(self._pools.serving())
        cause = "every worker's queue is full" if full else self._pools.why_none_serves().message
        raise unavailable(f"no worker took this request within {self.timeout:g} s; {cause}")

    async def hold_until_report(self, timeout: float) -> None:
        """Hold an admitted request that has no route, until any worker reports or the time is up."""
        with self._demand.holding():
            await self._registry.next_report(timeout)

    def _must_wait(self) -> bool:
        if self._pools.serving():
            return not self._admission.free_capacity()
        return self.can_scale_from_zero()
