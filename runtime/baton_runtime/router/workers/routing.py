"""Routing: the choice of a decode and a prefill worker for one attempt."""

import random
from collections.abc import Callable, Collection
from typing import NamedTuple

from baton_runtime.api.errors import overloaded
from baton_runtime.load import Role
from baton_runtime.router.requests.context import CanarySide, RequestContext
from baton_runtime.router.workers.placement import BlockHashes, choose
from baton_runtime.router.workers.pools import WorkerPools
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.transfer_health import TransferHealth, WorkerPair

# A request is offered to full workers until it has this many refusals. Each offer sends the prompt.
MAX_OFFERS = 3


class Route(NamedTuple):
    decode: RemoteWorker
    prefill: RemoteWorker | None
    several_prefills: bool = False  # so the next request of a conversation may go to another


class RouteQuery(NamedTuple):
    """What routing needs to know about one attempt."""

    fingerprint: str  # of the pool that admitted the request
    block_hashes: BlockHashes
    prompt_tokens: int  # with the output of earlier attempts
    total_tokens: int  # the prompt and the longest output
    allowed: Callable[[Role, list[RemoteWorker]], list[RemoteWorker]]  # narrows down a role's workers
    avoid: Collection[RemoteWorker]  # these are taken only when there is no other
    # Those whose queue was full. A new request gets a 429 once no other is left. None for an accepted one.
    refused: Collection[RemoteWorker] | None
    may_displace: Callable[[list[RemoteWorker]], bool]  # whether those full workers may make way for it
    adapter_id: str  # as in `SamplingParams`
    key: bytes  # as in `RequestContext.routing_key`
    numerics: str = ""  # of a deterministic request, which stays so only on workers that have the same

    def keeps_bits_on(self, worker: RemoteWorker) -> bool:
        return not self.numerics or worker.info.numerics == self.numerics


class WorkerSelector:
    def __init__(self, pools: WorkerPools, transfer_health: TransferHealth) -> None:
        self._pools, self._transfer_health = pools, transfer_health
        self._rng = random.Random()

    def route(self, context: RequestContext, query: RouteQuery) -> Route | None:
        """Where to send the attempt, or None if no worker can take it now."""
        ready = self._pools.ready_workers(context.worker_features)
        usable = [w for w in ready if w.info.fingerprint == query.fingerprint and not w.quiet]
        if query.adapter_id:
            usable = [w for w in usable if w.info.role == "prefill" or w.adapters.holds(query.adapter_id)]
        prefills = query.allowed("prefill", [worker for worker in usable if worker.info.role == "prefill"])
        decodes = [w for w in usable if w.info.role == "decode" and (prefills or not w.info.needs_prefill)]
        if not (decode := self._choose_decode(decodes, query, context.side)):
            return None
        if side := context.side:
            own = [worker for worker in prefills if side.has(worker.revision)]
            spares_canary = not side.is_canary and side.has(decode.revision) and not decode.info.needs_prefill
            prefills = own if own or spares_canary else prefills
        return Route(decode, self._choose_prefill(prefills, decode, query), len(prefills) > 1)

    def _choose_decode(
        self, workers: list[RemoteWorker], query: RouteQuery, side: CanarySide | None
    ) -> RemoteWorker | None:
        workers = [worker for worker in workers if worker.info.context_length >= query.total_tokens]
        workers = query.allowed("decode", [w for w in workers if not self._pools.is_cut_off(w)] or workers)
        if not workers:
            return None
        if side:
            workers = _decodes_of(side, workers, query)
        if query.refused is not None:
            workers = _with_room(workers, query.refused, query.may_displace)
        return self._best(
            workers,
            query,
            lambda worker: worker not in query.avoid,
            query.keeps_bits_on,
            lambda worker: worker.free_capacity,
            lambda worker: not worker.short_of_states,
        )

    def _choose_prefill(
        self, workers: list[RemoteWorker], decode: RemoteWorker, query: RouteQuery
    ) -> RemoteWorker | None:
        health = self._transfer_health
        if not decode.info.needs_prefill:  # it would only wait for the handoff to fail
            workers = [worker for worker in workers if not health.has_only_failed(WorkerPair(decode, worker))]
            workers = [worker for worker in workers if worker.adapters.holds(query.adapter_id)]
        if not workers:
            return None
        return self._best(
            workers,
            query,
            lambda worker: worker.adapters.holds(query.adapter_id),
            lambda worker: worker.info.context_length > query.prompt_tokens,
            lambda worker: not health.fails(WorkerPair(decode, worker)),
            lambda worker: health.state_of(worker) != "fails",
            lambda worker: worker not in query.avoid,
            query.keeps_bits_on,
            lambda worker: not worker.overloaded,
        )

    def _best(
        self, workers: list[RemoteWorker], query: RouteQuery, *preferences: Callable[[RemoteWorker], object]
    ) -> RemoteWorker:
        """The cheapest worker, after applying in order each preference that leaves at least one."""
        for preference in preferences:
            workers = [worker for worker in workers if preference(worker)] or workers
        return choose(workers, query.block_hashes, self._rng, query.adapter_id, query.key)


def _decodes_of(side: CanarySide, workers: list[RemoteWorker], query: RouteQuery) -> list[RemoteWorker]:
    """A side with no worker uses the other's. So does the canary, if its own are full or have failed it."""
    own = [worker for worker in workers if side.has(worker.revision)]
    if side.is_canary:
        tried = {*query.avoid, *(query.refused or ())}
        own = [worker for worker in own if worker.free_capacity and worker not in tried]
    return own or workers


def _with_room(
    workers: list[RemoteWorker],
    refused: Collection[RemoteWorker],
    may_displace: Callable[[list[RemoteWorker]], bool],
) -> list[RemoteWorker]:
    untried = [worker for worker in workers if worker not in refused]
    if free := [worker for worker in untried if worker.free_capacity]:
        return free
    fair = [worker for worker in untried if worker.info.shares_fairly]
    if fair and len(refused) < MAX_OFFERS and may_displace(fair):
        return fair
    raise overloaded("every worker's queue is full", "queue_full")
