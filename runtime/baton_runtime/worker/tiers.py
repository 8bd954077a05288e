"""A replica's host cache and its use of the store, as the engine loop drives them."""

from collections.abc import Callable, Sequence
from functools import partial

from baton_runtime.kv_cache.events import KVEvents
from baton_runtime.kv_cache.host import HostCache
from baton_runtime.kv_transfer.tiers.commands import CallRanks, CheckMemory, HostPlan
from baton_runtime.kv_transfer.tiers.host_connector import HostConnector, HostLoad
from baton_runtime.kv_transfer.tiers.store_lookups import StoreLookups
from baton_runtime.kv_transfer.tiers.store_state import LoadRate, StoreState
from baton_runtime.kv_transfer.tiers.store_writer import StoreWriter
from baton_runtime.kv_transfer.tiers.writer import HostWriter
from baton_runtime.load import TierLoad
from baton_runtime.scheduler.dp_rank import DPRank
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler

# An answer enters the prefix cache in pieces of so many tokens, and not only at its end. A preempted request
# then loads it from the host, and computes only the rest again, which is quicker than to wait for a copy.
ANSWER_PIECE_TOKENS = 128


class DPRankTiers:
    def __init__(
        self,
        rank: DPRank,
        ranks: Sequence[int],
        plan: HostPlan,
        events: KVEvents,
        rate: LoadRate,
        store: StoreState | None,
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self._rank, self._ranks, self._call, self._is_checking = rank, ranks, call, False
        cache = rank.cache
        self.host = cache.host = host = HostCache(len(cache.groups), events)
        self.connector = HostConnector(
            host, plan, cache.page_size, rate, store, self._writes_through, ranks, call, clock
        )
        pools = [
            (cache.pool, dict(enumerate(group.index for group in cache.groups)), rank.draft_kv_gaps.pages)
        ]
        if cache.states:
            pools.append((cache.states.pool, {host.state_group: cache.states.index}, set()))
        self.writers: list[HostWriter] = []  # the first is for pages
        self.store_writers: list[StoreWriter] = []
        for is_state, pool in zip((False, True), pools, strict=False):
            slots = plan.of(is_state)
            onward = StoreWriter(host, is_state, slots, store, ranks, call) if store else None
            self.writers.append(HostWriter(*pool, host, slots, plan.is_eager, onward, ranks, call, clock))
            self.store_writers += [onward] if onward else []

    def tick(self) -> None:
        rank, size = self._rank, self._rank.cache.page_size
        for request in rank.active if self._writes_through(is_state=False) else ():
            uncached = request.num_computed_tokens - request.kv.tables[0].cached * size
            if uncached >= max(size, ANSWER_PIECE_TOKENS) and request.status is RequestStatus.RUNNING:
                rank.cache_computed(request)
        if not self._is_checking and (self.host.pages.total or self.host.states.total):
            self._is_checking = True
            self._call(self._ranks, CheckMemory(), int, self._checked)

    def _writes_through(self, is_state: bool) -> bool:
        return self.writers[is_state].writes_through

    def _checked(self, excesses: list[int]) -> None:
        excess, self._is_checking = max(excesses), False
        for writer in self.writers:
            if excess > 0:
                excess -= writer.growth.shrink(excess)


class CacheTiers:
    """A request loads from here first. Its role learns of it only then, as if the device had had that prefix.

    `members` are the ranks of each DP rank.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        members: Sequence[Sequence[int]],
        plan: HostPlan,
        has_store: bool,
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self.events, self._rate = KVEvents(), LoadRate()
        self.store = store = StoreState(scheduler.cost, clock) if has_store else None
        for_rank = partial(
            DPRankTiers, plan=plan, events=self.events, rate=self._rate, store=store, call=call, clock=clock
        )
        self.of_dp_ranks = [for_rank(*pair) for pair in zip(scheduler.dp_ranks, members, strict=True)]
        self._scheduler, self._plan = scheduler, plan
        self._loads: dict[Request, HostLoad] = {}
        self._host_tokens = self._store_tokens = 0
        self._lookups: StoreLookups | None = None
        if store:
            caches = [rank.cache for rank in scheduler.dp_ranks]
            self._lookups = StoreLookups(caches, store, members[0], call, clock)
            scheduler.on_add = self._lookups.expect

    @property
    def is_behind(self) -> bool:
        """Whether a store that answers still lacks something that the worker has cached."""
        return bool(self.store and self.store.is_up) and any(
            any(each.is_behind for each in tiers.writers)
            or any(each.is_behind for each in tiers.store_writers)
            for tiers in self.of_dp_ranks
        )

    def start_loads(self, admitted: list[Request]) -> list[Request]:
        """Returns the requests that load nothing from here."""
        for request in admitted:
            if request.kv.host_load_end:
                self._loads[request] = self.of_dp_ranks[request.dp_rank].connector.start_load(request)
        return self.others(admitted)

    def others(self, requests: list[Request]) -> list[Request]:
        """Those that are not loading from here."""
        return [request for request in requests if request not in self._loads]

    def poll(self, on_admitted: Callable[[list[Request]], None]) -> bool:
        """Returns whether the scheduler has something new to do."""
        changed = bool(self._lookups and self._lookups.poll())
        for request, load in self._loads.items():
            if request.status is not RequestStatus.LOADING:
                self.of_dp_ranks[request.dp_rank].connector.cancel(load)
        for tiers in self.of_dp_ranks:
            for load in tiers.connector.poll() if self._loads else ():
                changed = True
                if self._finish(load):
                    on_admitted([load.request])
            for writer in tiers.writers:
                writer.poll(is_busy=bool(self._scheduler.steps_in_flight))
            for store_writer in tiers.store_writers:
                store_writer.poll()
        return changed

    def tick(self) -> None:
        for tiers in self.of_dp_ranks:
            tiers.tick()

    def host_load(self) -> TierLoad:
        hosts = [tiers.host for tiers in self.of_dp_ranks]
        return TierLoad(
            tokens_total=self._tokens_in(self._plan.pages.slots * len(hosts)),
            tokens_cached=self._tokens_in(sum(len(index) for host in hosts for index in host.indexes[:-1])),
            pages_in_use=sum(host.slots_in_use for host in hosts),
            loaded_tokens=self._host_tokens,
            written_tokens=self._tokens_in(sum(tiers.writers[0].written for tiers in self.of_dp_ranks)),
            tokens_per_second=self._rate.tokens_per_second,
        )

    def store_load(self) -> TierLoad | None:
        if not (store := self.store):
            return None
        return TierLoad(
            loaded_tokens=self._store_tokens,
            written_tokens=self._tokens_in(sum(each.store_writers[0].written for each in self.of_dp_ranks)),
            failures=store.failures,
            tokens_per_second=store.rate.tokens_per_second,
            available=store.is_up,
        )

    def _tokens_in(self, pages: int) -> int:
        """Outside the worker, a page is one of each cache group."""
        limits = self._scheduler.limits
        return pages * limits.page_size // len(limits.cache_kinds)

    def _finish(self, load: HostLoad) -> bool:
        """Returns whether the request is still admitted."""
        request = load.request
        del self._loads[request]
        if request.status is RequestStatus.LOADING and request.draft_kv_gap is None:
            request.draft_kv_gap = load.draft_kv_gap
        self._scheduler.record_load(request, load.num_loaded_tokens)
        if is_admitted := self._scheduler.finish_host_load(request):
            request.num_host_tokens, request.num_store_tokens = load.host_tokens, load.store_tokens
            self._host_tokens += load.host_tokens
            self._store_tokens += load.store_tokens
        return is_admitted
