"""Admission, and the choice of a fingerprint and of workers among those that are live now."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from baton_runtime.api.errors import ApiError
from baton_runtime.load import Role
from baton_runtime.router.requests.quarantine import Quarantine
from baton_runtime.router.workers.demand import DemandCounters
from baton_runtime.router.workers.placement import choose
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.transfer_health import TransferHealth, WorkerPair

# A place can come free with no report to announce it.
RECHECK_SECONDS = 0.25


class Route(NamedTuple):
    decode: RemoteWorker
    prefill: RemoteWorker | None


class Admission:
    """Keeps a request's place in a pool until `close`: while it is tokenized, it is on no worker."""

    def __init__(self, pool: list[RemoteWorker], open_admissions: set["Admission"]) -> None:
        self.fingerprint, self.model = pool[0].info.fingerprint, pool[0].model
        self.adapters, self.rope_switch = pool[0].info.adapters, max(w.info.rope_switch for w in pool)
        self.context_lengths = {worker.info.context_length for worker in pool}
        self._open = open_admissions
        self._open.add(self)

    def close(self) -> None:
        self._open.discard(self)


def overloaded(reason: str) -> ApiError:
    return ApiError(429, "overloaded", f"{reason}; try again shortly", headers={"Retry-After": "1"})


def unavailable(reason: str, code: str = "no_worker") -> ApiError:
    return ApiError(503, code, reason, headers={"Retry-After": "5"})


class Dispatcher:
    """With `hold_timeout` above 0, somebody starts workers when `demand` shows a held request."""

    def __init__(
        self, registry: WorkerRegistry, hold_timeout: float = 0, adapters: Iterable[str] = ()
    ) -> None:
        self._adapters = set(adapters)
        self.registry = registry
        self.demand = DemandCounters()
        self.proofs = TransferHealth(registry)
        self.quarantine = Quarantine(registry)
        self.hold_timeout = hold_timeout
        self._first_in_line = asyncio.Lock()  # it is fair, so held requests go on in order of arrival
        self._in_line = 0
        self._admitted: set[Admission] = set()
        self._rng = random.Random()

    def _ready(self, salted: bool) -> list[RemoteWorker]:
        """A worker that knows no cache salt would share a salted request's KV with everybody."""
        return [w for w in self.registry.workers if w.ready and (w.info.salts_cache or not salted)]

    def pools(self, salted: bool = False) -> dict[str, list[RemoteWorker]]:
        """The decode workers that can answer, by fingerprint."""
        ready = self._ready(salted)
        prefilled = {worker.info.fingerprint for worker in ready if worker.info.role == "prefill"}
        pools: dict[str, list[RemoteWorker]] = {}
        for worker in ready:
            info = worker.info
            if info.role == "decode" and (not info.needs_prefill or info.fingerprint in prefilled):
                pools.setdefault(info.fingerprint, []).append(worker)
        return pools

    def adapters(self) -> list[str]:
        """Those that the router was told of, and those that any worker has."""
        return sorted(self._adapters.union(*(worker.info.adapters for worker in self.registry.workers)))

    def why_no_pool(self) -> ApiError:
        ready = [worker.info for worker in self.registry.workers if worker.ready]
        decode, prefill = (
            ", ".join(sorted({info.fingerprint for info in ready if info.role == role}))
            for role in ("decode", "prefill")
        )
        if decode and prefill:
            return unavailable(
                f"the decode workers have the fingerprint {decode} and the prefill workers {prefill}; "
                "give both roles the same model, revision, dtype and chat template",
                "fingerprint_mismatch",
            )
        reason = "no decode worker is ready"
        if decode:
            reason = "no prefill worker is ready, and `disaggregate` is `always`"
        return unavailable("; ".join([reason, *self.registry.problems]))

    def why_unready(self) -> ApiError | None:
        """Why a request sent now would not be answered, not even after waking."""
        decodes = [worker for pool in self.pools().values() for worker in pool]
        if not decodes:
            return None if self.can_wake() else self.why_no_pool()
        bound = [worker for worker in decodes if worker.info.needs_prefill]
        verdicts = {self.proofs.verdict(worker) for worker in bound}
        if len(bound) < len(decodes) or "works" in verdicts:
            return None
        if "fails" in verdicts:
            fact = "KV does not move from prefill to decode workers, and `disaggregate` is `always`"
            return unavailable(f"{fact}; see the router's log", "handoff_failed")
        # A service that is waking was ready a moment ago, and stays so.
        return None if self.hold_timeout else unavailable("no handoff has been proved yet")

    def _is_cut_off(self, decode: RemoteWorker) -> bool:
        return decode.info.needs_prefill and self.proofs.verdict(decode) == "fails"

    def _best_pools(self, salted: bool = False) -> dict[str, list[RemoteWorker]]:
        """Workers that no KV reaches are a last resort. Their fault may have healed since its last probe."""
        pools = self.pools(salted)
        working = {key: [w for w in pool if not self._is_cut_off(w)] for key, pool in pools.items()}
        return {fingerprint: pool for fingerprint, pool in working.items() if pool} or pools

    def can_wake(self) -> bool:
        """Whether starting a worker would make a pool: not if both roles are there and cannot pair."""
        roles = {worker.info.role for worker in self.registry.workers if worker.ready}
        return self.hold_timeout > 0 and roles != {"prefill", "decode"}

    async def awake(self, size: int) -> float | None:
        """Every request that needs a worker or a tokenizer waits here first, in the task that answers it.

        `size` is that of its body. Returns for how long it was held, if it was. `admit` must follow with no
        wait between, since the next in line goes by the room that is left.
        """
        self.demand.arrive()
        await self.registry.looked.wait()
        if self.pools():
            if self._in_line and self._room() <= self._in_line:
                raise overloaded("the workers' room is kept for requests that waited for them to start")
            return None
        if not self.can_wake():
            return None
        if not self.demand.can_hold(size):
            raise overloaded("the service is starting, and too many requests wait for it")
        self._in_line += 1
        began = time.monotonic()
        try:
            with self.demand.holding(size), suppress(TimeoutError):
                async with asyncio.timeout(self.hold_timeout), self._first_in_line:
                    while not self._room() if self.pools() else self.can_wake():
                        await self.registry.news(RECHECK_SECONDS)
                    return time.monotonic() - began
        finally:
            self._in_line -= 1
        cause = "every worker's queue is full" if self.pools() else self.why_no_pool().message
        raise unavailable(f"no worker took this request within {self.hold_timeout:g} s; {cause}")

    async def wait_for_worker(self, timeout: float) -> None:
        """Where an admitted request that has no route waits for news. Meanwhile it counts as held."""
        with self.demand.holding():
            await self.registry.news(timeout)

    def _room(self) -> int:
        return sum(self._room_in(self._best_pools()).values())

    def _room_in(self, pools: dict[str, list[RemoteWorker]]) -> dict[str, int]:
        admitted = Counter(admission.fingerprint for admission in self._admitted)
        return {
            fingerprint: max(sum(worker.room for worker in pool) - admitted[fingerprint], 0)
            for fingerprint, pool in pools.items()
        }

    def admit(self, adapter: str | None = None, salted: bool = False) -> Admission:
        """Choose a pool that has room for a new request. During a rollout, only some may suit it."""
        pools = self._best_pools(salted)
        if not pools and self.pools():
            raise unavailable("the ready workers are of a release that ignores `cache_salt`; upgrade them")
        if not pools:
            raise self.why_no_pool()
        if adapter and not (pools := {key: p for key, p in pools.items() if adapter in p[0].info.adapters}):
            raise unavailable(f"no ready worker has the adapter {adapter!r}")
        room = self._room_in(pools)
        weights = {
            # A pool that has gone quiet is a last resort.
            fingerprint: sum(worker.info.max_running for worker in pool if not worker.quiet) or 1e-9
            for fingerprint, pool in pools.items()
            if room[fingerprint]
        }
        if not weights:
            raise overloaded("every decode worker's queue is full")
        (fingerprint,) = self._rng.choices(list(weights), list(weights.values()))
        return Admission(pools[fingerprint], self._admitted)

    def route(
        self,
        fingerprint: str,
        digests: Callable[[int], Sequence[int]],
        *,
        prompt_tokens: int,
        total_tokens: int,
        salted: bool,
        allowed: Callable[[Role, list[RemoteWorker]], list[RemoteWorker]],
        avoid: Collection[RemoteWorker],
        refused: Collection[RemoteWorker] | None,
    ) -> Route | None:
        """Where to send an attempt, or None if nowhere for now.

        `allowed` narrows down a role's workers. Those in `avoid` are taken only when there is no other.
        `refused` holds those that had no room for a new request, which gets a 429 once none is left. It is
        None for one that was once accepted.
        """
        usable = [w for w in self._ready(salted) if w.info.fingerprint == fingerprint and not w.quiet]
        prefills = allowed("prefill", [worker for worker in usable if worker.info.role == "prefill"])
        decodes = [
            worker
            for worker in usable
            if worker.info.role == "decode"
            and worker.info.context_length >= total_tokens
            and (prefills or not worker.info.needs_prefill)
        ]
        decodes = allowed("decode", [worker for worker in decodes if not self._is_cut_off(worker)] or decodes)
        if not decodes:
            return None
        if refused is not None:
            decodes = [worker for worker in decodes if worker.room and worker not in refused]
            if not decodes:
                raise overloaded("every worker's queue is full")

        def best(workers: list[RemoteWorker], *wishes: Callable[[RemoteWorker], object]) -> RemoteWorker:
            for wish in wishes:
                workers = [worker for worker in workers if wish(worker)] or workers
            return choose(workers, digests, self._rng)

        decode = best(decodes, lambda worker: worker not in avoid, lambda worker: worker.room)
        if not decode.info.needs_prefill:  # it would only wait for the handoff to fail
            prefills = [
                worker for worker in prefills if not self.proofs.is_hopeless(WorkerPair(decode, worker))
            ]
        if not prefills:
            return Route(decode, None)
        prefill = best(
            prefills,
            lambda worker: worker.info.context_length > prompt_tokens,
            lambda worker: not self.proofs.fails(WorkerPair(decode, worker)),
            lambda worker: self.proofs.verdict(worker) != "fails",
            lambda worker: worker not in avoid,
            lambda worker: not worker.swamped,
        )
        return Route(decode, prefill)
