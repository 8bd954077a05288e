"""The scheduler: continuous batching with chunked prefill and preemption, over a replica's DP ranks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import inf
from typing import NamedTuple

from baton_runtime.scheduler.accounts import Accounts
from baton_runtime.scheduler.adapter_queue import AdapterQueue
from baton_runtime.scheduler.adapter_slots import AdapterSlots
from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.batch_turns import BatchTurns
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.commit import StepOutputs, commit_batch, commit_verification
from baton_runtime.scheduler.dp_rank import DPRank, ExternalKV
from baton_runtime.scheduler.headroom import Headroom
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput, ScheduledBatch
from baton_runtime.scheduler.pacing import Pacing
from baton_runtime.scheduler.preemption import Preemptor
from baton_runtime.scheduler.prompts import PromptPlanner
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.speculation import SpeculationPlanner
from baton_runtime.scheduler.step_cost import StepCost
from baton_runtime.scheduler.victims import heavier_than, is_only_batch_request, refusable_of
from baton_runtime.scheduler.waiting_queue import WaitingQueue

# The cost of one running request, in prompt tokens, when a DP rank is chosen.
REQUEST_COST = 64

STEPS_IN_FLIGHT = 2  # without pipeline stages: one runs while the next is prepared


class SchedulerOutput(NamedTuple):
    batches: list[ScheduledBatch]  # one for each DP rank, some perhaps empty; none if there is no step to run
    admitted: list[Request]  # also after a preemption. Those that are LOADING wait for `start_load`.
    interrupted: list[Request]  # preempted while LOADING: their loads must be cancelled


class Scheduler:
    """`schedule` plans a step, and `commit` takes its outputs, in the same order. Several may be in flight.

    `limits` are each DP rank's, except that all share one queue: a request gets its DP rank with its pages.
    A connector that needs the `caches` or the `cost` is built with them first, and they are given to both.
    """

    def __init__(
        self,
        limits: EngineLimits,
        dp_size: int = 1,
        pp_size: int = 1,
        connector: ExternalKV | None = None,
        speculation: SpeculationPlanner | None = None,
        *,
        caches: ReplicaCaches | None = None,
        cost: StepCost | None = None,
    ) -> None:
        self.limits, self.pp_size, self.speculation = limits, pp_size, speculation
        caches = caches or ReplicaCaches(limits, dp_size)
        self.kv_events, self.accounts = caches.events, Accounts()
        self.cost = cost or StepCost()
        self.on_add: Callable[[Request], None] | None = None
        self._pacing = Pacing(self.accounts, self.cost, pp_size, limits.chunk_tokens)
        self.waiting = WaitingQueue(self.accounts, limits.chunk_tokens)
        self.adapters = AdapterSlots(limits.adapter_bytes)
        self._headroom = Headroom(self.accounts, self._pacing)
        shared = self.accounts, self.waiting, self._pacing, self._headroom, connector, self.adapters
        self.dp_ranks = [DPRank(limits, cache, *shared) for cache in caches.of_dp_ranks]
        self.parked = AdapterQueue(self.adapters, self.accounts, self.waiting, self.dp_ranks)
        self.prefill_tokens = self.generated_tokens = self.batch_prefill_tokens = 0
        self._planners = [PromptPlanner(rank, limits, self._pacing) for rank in self.dp_ranks]
        self._preemptor = Preemptor(self.dp_ranks, self.waiting)
        self._batch_turns = BatchTurns(self.accounts, self.waiting, self._pacing, self.dp_ranks)
        self._in_flight: deque[list[BatchBuilder]] = deque()
        self._most_in_flight = max(STEPS_IN_FLIGHT, pp_size)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def next_step_after(self) -> float:
        """For how many seconds the step in flight should have run before `schedule` plans another."""
        is_next = len(self._in_flight) == 1 and self.pp_size == 1
        return self._headroom.seconds_before_next(self._in_flight[0]) if is_next else 0

    @property
    def num_active(self) -> int:
        return sum(len(rank.active) for rank in self.dp_ranks)

    @property
    def preemptions(self) -> int:
        return sum(rank.preemptions for rank in self.dp_ranks)

    @property
    def pages_in_use(self) -> int:
        """Held by requests, and not only by the prefix cache. Each is one cache group's."""
        return sum(rank.cache.pool.total - rank.cache.pool.available for rank in self.dp_ranks)

    @property
    def states_in_use(self) -> int:
        """Likewise, of the state slots."""
        pools = (rank.cache.states.pool for rank in self.dp_ranks if rank.cache.states)
        return sum(pool.total - pool.available for pool in pools)

    @property
    def is_full(self) -> bool:
        """Whether one more request would make the queue too long, not counting those about to be admitted."""
        if len(self.waiting) < self.limits.max_queued:
            return False
        # A router gives an ended request's place away at once, while a step may still pin its row.
        rows = {
            rank: len(rank.free_rows) + sum(r.status is RequestStatus.ENDED for r in rank.active)
            for rank in self.dp_ranks
        }
        pages = {rank: rank.cache.pool.available for rank in self.dp_ranks if rows[rank]}
        queued = len(self.waiting)
        for request in self.waiting:
            rank = max(pages, key=pages.__getitem__, default=None)
            if not rank or (needed := rank.cache.pages_to_run(request.kv, len(request.tokens))) > pages[rank]:
                return queued >= self.limits.max_queued
            pages[rank] -= needed
            rows[rank] -= 1
            queued -= 1
            if not rows[rank]:
                del pages[rank]
        return not self.limits.max_queued and not any(pages.values())

    def active(self) -> Iterator[Request]:
        """The requests that hold pages, oldest first within each DP rank."""
        return chain.from_iterable(rank.active for rank in self.dp_ranks)

    def requests(self) -> Iterator[Request]:
        return chain(self.waiting, self.parked.requests, self.active())

    def pending_tokens(self) -> tuple[int, int]:
        """Prompt tokens that have been accepted, and not yet computed or loaded: all, and the batch ones."""
        total = of_batch = 0
        for request in self.requests():
            tokens = request.num_prompt_tokens - request.num_computed_tokens
            if tokens > 0 and request.status is not RequestStatus.ENDED and not request.is_probe:
                total += tokens
                of_batch += tokens * request.share.is_batch
        return total, of_batch

    def add(self, request: Request) -> None:
        request.yields = request.share.is_batch
        self.accounts.open(request)
        self.waiting.push(request)
        if self.on_add:
            self.on_add(request)

    def offer(self, request: Request) -> Request | None:
        """Add a request. If the queue was full, returns the one to refuse and `end`: it, or a heavier user's.

        Where that user has none that may be refused, the queue grows, by at most the number of slots.
        """
        is_full = request.is_refusable and self.is_full
        self.add(request)
        most = self.limits.max_queued + self.limits.max_running * len(self.dp_ranks)
        if not is_full:
            if (
                len(self.parked.requests) < most
                or not request.is_refusable
                or self.parked.is_open_to(request)
            ):
                return None
            return self.parked.refusable_for(request)
        is_owed_a_place = is_only_batch_request(request)
        for account in heavier_than(request):
            if refused := next(refusable_of(account, self.accounts), None):
                return refused
            is_owed_a_place = is_owed_a_place or bool(account.waiting) or self.waiting.peek() is request
        return None if is_owed_a_place and len(self.waiting) <= most else request

    def end(self, request: Request) -> None:
        """Stop a request in any state."""
        if request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
            self.accounts.close(request)
            request.status = RequestStatus.ENDED
            if request.adapter_slot:
                self.adapters.unpin(request)
        elif request.status is RequestStatus.PARKED:
            self.parked.remove(request)
            request.status = RequestStatus.ENDED
        elif request.status is not RequestStatus.ENDED:
            self.dp_ranks[request.dp_rank].leave(request, RequestStatus.ENDED)

    def record_load(self, request: Request, num_loaded_tokens: int) -> None:
        """A connector has filled a request's pages up to that position."""
        if request.status is RequestStatus.LOADING:
            request.num_scheduled_tokens = request.num_computed_tokens = num_loaded_tokens
            self.dp_ranks[request.dp_rank].cache_computed(request)

    def finish_load(self, request: Request) -> None:
        """A connector no longer touches a request's pages. Whatever it did not load is computed here.

        If it stopped before a window, the request has nothing to go on from, and is admitted anew.
        """
        self._stop_loading(request)
        self.unpin(request)

    def finish_host_load(self, request: Request) -> bool:
        """As `finish_load`. If True, the request counts as just admitted, and may be LOADING once more."""
        self._stop_loading(request)
        if request.status is RequestStatus.RUNNING:
            self.dp_ranks[request.dp_rank].go_on_from_host(request)
        self.unpin(request)
        return request.status in (RequestStatus.RUNNING, RequestStatus.LOADING)

    def pin(self, request: Request) -> None:
        """Keep a request's pages while something copies them, even if it ends meanwhile."""
        request.pins += 1

    def unpin(self, request: Request) -> None:
        self.dp_ranks[request.dp_rank].unpin(request)

    def schedule(self, elapsed: float = inf) -> SchedulerOutput | None:
        """Admit what fits, and plan the next step. None if there is nothing to do, or enough is in flight.

        The oldest step in flight has run for `elapsed` seconds. Call again when that is `next_step_after`.
        """
        if len(self._in_flight) >= self._most_in_flight or elapsed < self.next_step_after:
            return None
        self._batch_turns.update()
        admitted: list[Request] = []
        head, builders = self.waiting.peek(), None
        if self.parked.requests or (head and head.adapter_id):
            head = self._head_with_adapter()
        interrupted = self._preemptor.make_room(head) if head else []  # first, so that no step pins them anew
        if self.speculation:
            builders = self.speculation.plan(self.dp_ranks, self._next_up())
        if builders is None and head and self._pauses_batch_for(head):
            self._headroom.paused()
            builders, admitted = self._plan_step(pauses_batch=True)
            if not any(builder.requests for builder in builders):
                builders = None
        if builders is None:
            builders, more = self._plan_step()
            admitted += more
        if not any(builder.requests for builder in builders):
            return SchedulerOutput([], admitted, interrupted) if admitted or interrupted else None
        if self.speculation:
            self.speculation.launched(builders)
        self._in_flight.append(builders)
        batches = [rank.finish_batch(each) for rank, each in zip(self.dp_ranks, builders, strict=True)]
        if self.adapters.pooled or self.adapters.is_changed:
            self._add_adapters(builders)
        return SchedulerOutput(batches, admitted, interrupted)

    def commit(self, outputs: Sequence[ModelRunnerOutput], seconds: float = 0) -> StepOutputs:
        """Take the oldest step's outputs, one for each DP rank. It had the device for `seconds`, if known."""
        step, builders = StepOutputs(), self._in_flight.popleft()
        if seconds:
            self._pacing.record([builder.batch for builder in builders], seconds)
        for rank, builder, output in zip(self.dp_ranks, builders, outputs, strict=True):
            if self.speculation and builder.batch.verification:
                commit_verification(self.speculation, rank, builder, output, step)
            else:
                commit_batch(rank, builder, output, step)
        self.prefill_tokens += step.prefill_tokens
        self.batch_prefill_tokens += step.batch_prefill_tokens
        self.generated_tokens += step.generated_tokens
        if self.speculation:
            self.speculation.committed(step.generated_tokens if step.requests else None)
        return step

    def _stop_loading(self, request: Request) -> None:
        if request.status is RequestStatus.LOADING:
            rank, request.status = self.dp_ranks[request.dp_rank], RequestStatus.RUNNING
            if not rank.cache.can_compute_from(request.kv, request.num_computed_tokens):
                rank.leave(request, RequestStatus.PREEMPTED)

    def _pauses_batch_for(self, head: Request) -> bool:
        return self._headroom.may_pause_for(head) and any(
            (plan := rank.plan_admission(head)) and not plan.loads for rank in self.dp_ranks
        )

    def _plan_step(self, pauses_batch: bool = False) -> tuple[list[BatchBuilder], list[Request]]:
        """An ordinary one. Also returns the requests that it admitted."""
        builders = [rank.start_batch(self.pp_size, pauses_batch) for rank in self.dp_ranks]
        for rank, builder in zip(self.dp_ranks, builders, strict=True):
            if builder.prompts or (rank.free_rows and self.waiting):
                return builders, self._add_prompts(builders)
        return builders, []

    def _head_with_adapter(self) -> Request | None:
        """What is parked first takes part in the adapters' turns, and those may bring a new head."""
        parked, is_stepping = self.parked, bool(self._in_flight)
        parked.next_head(is_stepping)
        if parked.requests:
            parked.update(is_stepping)
        return parked.next_head(is_stepping)

    def _add_adapters(self, builders: list[BatchBuilder]) -> None:
        self.adapters.steps += 1
        changes = self.adapters.take_changes() if self.adapters.is_changed else []
        for builder in builders:
            builder.batch.new_adapters = changes
            builder.batch.adapted = any(request.adapter_slot for request in builder.requests)

    def _next_up(self, is_behind_long: bool = False) -> Iterator[Request]:
        """The queue's head, and then the short prompt that may pass it."""
        if (head := self.waiting.peek()) and head.adapter_id:
            head = self.parked.next_head(bool(self._in_flight))
        if head:
            yield head
            spare_slots = sum(len(rank.free_rows) for rank in self.dp_ranks) - (head is self.waiting.reserved)
            passer = self.waiting.passer_of(head, is_behind_long) if spare_slots > 0 else None
            if passer and self.parked.is_open_to(passer):
                yield passer

    def _add_prompts(self, builders: list[BatchBuilder]) -> list[Request]:
        """After the decodes. Returns the requests that it admitted."""
        free_slots = sum(len(rank.free_rows) for rank in self.dp_ranks)
        self._pacing.start_step(max(builder.batch.decodes for builder in builders), free_slots)
        for planner, builder in zip(self._planners, builders, strict=True):
            if builder.prompts:
                planner.start(builder)
        admitted = list(self._admit_all(builders))
        if any(builder.prompts for builder in builders):
            for planner, builder in zip(self._planners, builders, strict=True):
                planner.finish(builder)
            admitted += self._admit_all(builders)
        return admitted

    def _admit_all(self, builders: list[BatchBuilder]) -> Iterator[Request]:
        is_behind_long = any(builder.prompts for builder in builders)
        ranks = self.dp_ranks
        # Admitting only when there is budget left lets a request reuse what those before it computed.
        while (
            any(rank.free_rows for rank in ranks)
            and any(builder.budget for builder in builders)
            and (
                request := next(
                    (each for each in self._next_up(is_behind_long) if self._admit(each, builders)), None
                )
            )
        ):
            yield request

    def _admit(self, request: Request, builders: list[BatchBuilder]) -> bool:
        """Put a waiting request on the DP rank where it has least to wait for, if any has room."""
        offers, can_start = [], False
        for number, (rank, builder) in enumerate(zip(self.dp_ranks, builders, strict=True)):
            if (builder.starved and rank.active) or not (plan := rank.plan_admission(request)):
                continue
            has_room = plan.loads or self._planners[number].has_room(builder, request, plan.num_cached_tokens)
            can_start = can_start or has_room
            # A window takes its pages with its first chunk. Until then, others would count on them too.
            if has_room or not rank.cache.frees_early:
                wait = builder.backlog + REQUEST_COST * len(rank.active) - plan.cache_value
                offers.append((wait, -rank.cache.pool.free, number, plan, has_room))  # most free evict least
        if not can_start:
            return False
        *_, number, plan, has_room = min(offers)
        self.waiting.take(request)
        request.dp_rank = number
        self.dp_ranks[number].admit(request, plan)
        self._planners[number].add_admitted(builders[number], request, has_room)
        return True
