"""One attention-DP rank as the scheduler sees it: its running requests, its rows and its KV cache."""

from typing import Protocol

from baton_runtime.kv_cache.manager import KVCacheManager, PagePlan
from baton_runtime.scheduler.accounts import CHARGE_TOKENS, Accounts
from baton_runtime.scheduler.adapter_slots import AdapterSlots
from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.draft_backfill import DraftKVGaps
from baton_runtime.scheduler.headroom import Headroom
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.mm_inputs import least_end, mm_inputs_of, outside_images
from baton_runtime.scheduler.output import LAST_SAMPLED, ScheduledBatch
from baton_runtime.scheduler.pacing import Pacing
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.victims import in_tokens, victim_among
from baton_runtime.scheduler.waiting_queue import WaitingQueue


class ExternalKV(Protocol):
    """The scheduler's view of a KV connector."""

    def match(self, request: Request, num_cached_tokens: int) -> int:
        """Up to which position it would load a request's KV. `num_cached_tokens` means that it would not.

        This is a query. It changes nothing, and may be asked often before the request is admitted.
        """


class DPRank:
    """A preempted request goes back to `waiting`, which all DP ranks share."""

    def __init__(
        self,
        limits: EngineLimits,
        cache: KVCacheManager,
        accounts: Accounts,
        waiting: WaitingQueue,
        pacing: Pacing,
        headroom: Headroom,
        connector: ExternalKV | None,
        adapters: AdapterSlots,
    ) -> None:
        self.cache = cache
        self.active: dict[Request, None] = {}  # all that hold pages, oldest first
        self.free_rows = list(range(limits.max_running - 1, -1, -1))
        self.draft_kv_gaps = DraftKVGaps(limits.page_size)
        self.preemptions = 0
        self.leaving = 0  # active requests whose pages come back as soon as nothing pins them
        self._limits, self._waiting, self._connector = limits, waiting, connector
        self._accounts, self._pacing, self._headroom = accounts, pacing, headroom
        self._adapters = adapters
        self._ended_processors: list[int] = []
        self._too_small: dict[Request, int] = {}  # for the queue's head and its passer: the room that was

    def start_batch(self, pp_size: int, pauses_batch: bool = False) -> BatchBuilder:
        """The next step of the requests that are here: their decodes. Their prompts are only listed."""
        builder = BatchBuilder(self._limits.chunk_tokens)
        requests, batch, prompts = builder.requests, builder.batch, builder.prompts
        rows, ends, inputs, running = batch.rows, batch.ends, batch.tokens, RequestStatus.RUNNING
        active = list(self.active) if pp_size == 1 else self._microbatch(pp_size)
        is_plain = len(self.cache.groups) == 1 and not (self.cache.frees_early or self.cache.states)
        for request in [each for each in active if not each.yields] if pauses_batch else active:
            position, tokens = request.num_scheduled_tokens, request.tokens
            # All that `builder.add` would do for a decode in mid-stream, at a third of its cost.
            if position < request.decodes_until or (is_plain and self._add_page(request, batch)):
                request.num_scheduled_tokens = end = position + 1
                request.pins += 1
                requests.append(request)
                rows.append(request.row)
                ends.append(end)
                inputs.append(tokens[position] if position < len(tokens) else LAST_SAMPLED)
            elif request.status is not running or position == request.max_kv_tokens:
                continue
            elif position + 1 < len(tokens):
                prompts.append(request)
            elif position < request.kv.num_allocated_tokens or self._grow(request):
                if self.cache.states:
                    self.cache.prepare_step(request.kv, position + 1)
                builder.add(request, 1)
            else:
                builder.starved = True
        batch.decodes, batch.counts = len(requests), [1] * len(requests)
        return builder

    def add_chunk(self, builder: BatchBuilder, request: Request, count: int) -> None:
        """Add so many tokens of a running request's prompt, or as many as the free pages allow."""
        start = request.num_scheduled_tokens
        end, least = start + count, start + 1
        if whole_images := count and request.images and self._limits.whole_image_tokens:
            reserved = (self._limits.chunk_tokens + 1) // 2 * builder.reserves_half
            if (least := least_end(request)) > max(end, start + builder.budget - reserved):
                return
            end = max(least, outside_images(request, end))
        if end > request.kv.num_allocated_tokens and not self._grow_prompt(request, end, least):
            builder.starved, end = True, request.kv.num_allocated_tokens
            end = outside_images(request, end) if whole_images else end
        if start < end and request.status is RequestStatus.RUNNING:
            end = self.cache.prepare_step(request.kv, end)
            builder.add(request, end - start)
            builder.budget -= end - start

    def finish_batch(self, builder: BatchBuilder) -> ScheduledBatch:
        batch = builder.batch
        if builder.requests:
            if len(batch.tokens) == len(builder.requests):
                batch.decodes = len(builder.requests)
            batch.ended_processors, self._ended_processors = self._ended_processors, []
            if self._limits.images:
                batch.mm_inputs = mm_inputs_of(batch, builder.requests)
        return batch

    def plan_admission(self, request: Request) -> PagePlan | None:
        """How a waiting request would start here, or None if it does not fit."""
        if not self.has_slot_for(request) or request.kv.awaits_store:
            return None
        room = self._room_for(request)
        if request in self._too_small and room <= self._too_small[request]:
            return None  # without looking its prefix up again in every step
        plan = self._plan(request)
        if plan.pages_needed <= room:
            return plan if self.cache.can_admit(plan) else None
        if len(self._too_small) > 2:
            self._too_small.clear()
        self._too_small[request] = room
        return None

    def has_slot_for(self, request: Request) -> bool:
        return len(self.free_rows) > self._headroom.free_slots(request, self._limits.max_running)

    def pages_short_for(self, request: Request) -> int:
        return self._plan(request).pages_needed - self._room_for(request)

    def room_from(self, victim: Request, request: Request) -> int:
        """The pages that a waiting request would gain if an active one left."""
        return self.cache.pages_held_alone(victim.kv) + self._spare_pages(request, 1)

    def admit(self, request: Request, plan: PagePlan) -> None:
        """`plan` is what `plan_admission` has just returned. A load pins the request until it is over."""
        self._take_pages(request, plan)
        request.row, request.is_new = self.free_rows.pop(), True
        request.admitted_with, request.is_refusable, request.may_preempt = len(request.tokens), False, True
        self.active[request] = None
        self._too_small.clear()
        self._accounts.activate(request)
        if request.adapter_id:
            self._adapters.pin(request)
        if not (request.share.is_batch or request.is_probe):
            self._pacing.saw_interactive(request)

    def go_on_from_host(self, request: Request) -> None:
        """A request that is still pinned has loaded a prefix. The connector may have more of its prompt."""
        kv, loaded = request.kv, request.num_computed_tokens
        request.num_cached_tokens = kv.num_resumable_tokens = loaded
        if not self._connector or self._connector.match(request, loaded) <= loaded:
            return
        self.cache.release(kv)  # its windows and its state must start where that load ends
        kv.skips_host = True
        plan = self._plan(request)
        if plan.pages_needed <= self.cache.pool.available and self.cache.can_admit(plan):
            self._take_pages(request, plan)
        else:
            self.leave(request, RequestStatus.PREEMPTED)

    def cache_computed(self, request: Request) -> None:
        """Offer the prefix cache what a request has computed."""
        if entries := self.cache.cache(request.kv, request.num_computed_tokens):
            self.draft_kv_gaps.record(request, entries)

    def free_unneeded(self, request: Request) -> None:
        """Give up a request's snapshots, and the pages that have left its windows. All stay cached."""
        if self.cache.has_snapshots_to_cache(request.kv, request.num_computed_tokens):
            self.cache_computed(request)
        position = min(request.num_computed_tokens, len(request.tokens) - 1)
        if self.cache.frees_early and self.cache.can_free(request.kv, position):
            self.cache_computed(request)
            self.cache.free_unneeded(request.kv, position)

    def preempt(self, request: Request) -> None:
        self.preemptions += 1
        self.leave(request, RequestStatus.PREEMPTED)

    def leave(self, request: Request, status: RequestStatus) -> None:
        """Preempt or end an active request."""
        self.leaving += request.status is not RequestStatus.PREEMPTED
        request.status, request.decodes_until = status, 0
        if not request.pins:
            self.release(request)

    def unpin(self, request: Request) -> None:
        request.pins -= 1
        if not request.pins and request.status in (RequestStatus.PREEMPTED, RequestStatus.ENDED):
            self.release(request)

    def release(self, request: Request) -> None:
        """Take back the row and the pages of a request that has left, and that nothing pins."""
        if request.kv.tables:
            self.cache_computed(request)
            self.cache.release(request.kv)
        self.free_rows.append(request.row)
        if request.needs_logits_processing and not request.is_new:
            self._ended_processors.append(request.row)
        self.leaving -= 1
        del self.active[request]
        self._accounts.deactivate(request)
        if request.adapter_slot:
            self._adapters.unpin(request)
        request.num_scheduled_tokens = request.num_computed_tokens = 0
        if request.status is RequestStatus.PREEMPTED:
            request.status = RequestStatus.WAITING
            self._waiting.push(request, was_preempted=True)
        else:
            self._accounts.close(request)

    def _take_pages(self, request: Request, plan: PagePlan) -> None:
        self.cache.admit(request.kv, len(request.tokens), plan)
        cached = plan.num_cached_tokens
        request.num_cached_tokens = request.num_scheduled_tokens = request.num_computed_tokens = cached
        request.draft_kv_gap = self.draft_kv_gaps.first_in(plan.hits[0][1])
        request.status = RequestStatus.LOADING if plan.loads else RequestStatus.RUNNING
        request.pins += plan.loads

    def _plan(self, request: Request) -> PagePlan:
        given = request.kv, len(request.tokens), request.num_reusable_tokens
        plan = self.cache.plan_compute(*given)
        if self.cache.host and (from_host := self.cache.plan_host_load(*given, plan)):
            return from_host
        cached = plan.num_cached_tokens
        if self._connector and (end := self._connector.match(request, cached)) > cached:
            return self.cache.plan_load(*given, plan, end)
        return plan

    def _room_for(self, request: Request) -> int:
        kept = self._headroom.free_pages(request, self._limits.pages) if self.active else 0
        return self.cache.pool.available - self._spare_pages(request, len(self.active)) - kept

    def _microbatch(self, pp_size: int) -> list[Request]:
        """A pipeline's first stage needs a token that its last one samples, so a request waits for its step.

        Each step takes only its share of those that decode, which leaves the other stages theirs.
        """
        running = (r for r in self.active if r.status is RequestStatus.RUNNING)
        decoding = [r for r in running if r.num_scheduled_tokens + 1 >= len(r.tokens)]
        ready = [r for r in decoding if r.num_scheduled_tokens < len(r.tokens)]
        left_out = set(decoding).difference(ready[: -(-len(decoding) // pp_size)])
        return [request for request in self.active if request not in left_out]

    def _spare_pages(self, request: Request, others: int) -> int:
        """Room for every other request to grow into, so that none soon preempts this one."""
        return others * len(self.cache.groups) if request.params else 0

    def _add_page(self, request: Request, batch: ScheduledBatch) -> bool:
        """With one group of full attention: let a request that is at a page's end stay on the fast path."""
        kv, position, last = request.kv, request.num_scheduled_tokens, request.max_kv_tokens - 1
        if not 0 < request.decodes_until == position == kv.num_allocated_tokens < last:
            return False
        if (page := self.cache.pool.allocate_one()) is None:
            return False
        table = kv.tables[0]
        table.pages.append(page)
        batch.new_pages.append((request.row, 0, table.sent, [page]))
        table.sent += 1
        kv.num_allocated_tokens = end = position + self.cache.page_size
        request.decodes_until = end if end < last else last
        if position + 1 - request.num_charged_tokens >= CHARGE_TOKENS:
            request.flow.charge(request)
        return True

    def _grow_prompt(self, request: Request, end: int, least: int) -> bool:
        """Give a prompt's windows their pages up to `end`, or as many as there are. True if all came.

        For those up to `least`, without which it cannot go on, another request may be preempted.
        """
        cache, kv = self.cache, request.kv
        self.free_unneeded(request)
        room = cache.pool.available - self._spare_pages(request, len(self.active) - 1)
        cache.allocate(kv, cache.furthest_position(kv, end, room))
        if kv.num_allocated_tokens < least:
            self._grow(request, least - request.num_scheduled_tokens)
        return kv.num_allocated_tokens >= end

    def _grow(self, request: Request, count: int = 1) -> bool:
        """Give the next positions their pages. If too few are left or on their way, preempt a request."""
        cache, kv, end = self.cache, request.kv, request.num_scheduled_tokens + count
        if cache.frees_early or cache.states:
            self.free_unneeded(request)
        if cache.pool.available < len(kv.tables) * count:
            if request.pins and cache.can_free(kv, end - count):  # once its step in flight is over
                return False
            while cache.pool.available < cache.pages_missing(kv, end):
                if self.leaving:
                    return False
                running = [r for r in self.active if r.status is RequestStatus.RUNNING]
                self.preempt(victim := victim_among(running, in_tokens))
                if victim is request:
                    return False
        cache.allocate(kv, end)
        if end - request.num_charged_tokens >= CHARGE_TOKENS:
            request.flow.charge(request)
        return True
