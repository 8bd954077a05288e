"""A prefill worker's KV connector, which decides whether to load a prefix from the decode worker's cache."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.decode_peer import DecodePeer
from baton_runtime.kv_transfer.peers import LEASE_SECONDS, REVERSE_SLOTS, Peer
from baton_runtime.kv_transfer.receiver import KVReceiver, Source, Timeout
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.handoff import AnnounceRanks, KVOrder, PrefillRequest, PrefixOffer, PrefixRequest
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.step_cost import StepCost

log = logging.getLogger(__name__)

MAX_RECOMPUTED_TOKENS = 128  # so few are computed again if a load of so few has taken longer than that would
# The decode worker sees no progress during a load, so a load gets only this part of its waiting timeout.
PATIENCE = 0.25
TIMED_BYTES = 16 << 20  # the time of a smaller load says little about the link
TIMING_SECONDS = 60.0  # then the link gets another try
HARMLESS_SECONDS = 0.02  # a load may take this much longer than computing, since it leaves the device free
STUCK_SECONDS = 2.0  # a slot's read that has taken so long is from a frozen or dead worker


class Offer(NamedTuple):
    peer: DecodePeer
    handoff: int  # the decode worker's number for the request
    prefix: PrefixOffer


class Timing(NamedTuple):
    token_seconds: float
    at: float


class ShortLoad(NamedTuple):
    seconds: float
    at: float


class Started(NamedTuple):
    peer: DecodePeer
    position: int
    at: float


class DecodeConnector:
    """When a load fails, its offer is forgotten, and the request computes what is missing."""

    def __init__(
        self,
        staging: ReplicaStaging,
        caches: ReplicaCaches,
        cost: StepCost,
        options: EngineOptions,
        clock: Callable[[], float],
    ) -> None:
        self._limit = PATIENCE * options.disaggregation_waiting_timeout
        stall = Timeout(LEASE_SECONDS, "the limit for a reverse handoff")
        self.receiver = KVReceiver(staging, stall, stall, clock, REVERSE_SLOTS)
        self._cost, self._has_window = cost, caches.has_window
        self._staging, self._clock, self._has_state = staging, clock, any(staging.state_layout)
        self._peers: dict[Peer, DecodePeer] = {}  # by connection
        self._timings: dict[DecodePeer, Timing] = {}
        self._short_loads: dict[DecodePeer, ShortLoad] = {}  # the latest
        self._offers: dict[Request, Offer] = {}
        self._loads: dict[KVLoad, Started] = {}

    @property
    def bytes_loaded(self) -> int:
        return self.receiver.bytes_received

    def receive(self, connection: Peer, message: Message) -> None:
        if peer := self._peers.get(connection):
            self.receiver.receive(peer, message)
        elif isinstance(message, AnnounceRanks) and all(rank.staging for rank in message.ranks):
            self._peers[connection] = DecodePeer(connection, message.ranks, self._staging, self._clock)

    def lost(self, connection: Peer) -> None:
        """After the loads of its requests have been cancelled."""
        if peer := self._peers.pop(connection, None):
            self._timings.pop(peer, None)
            self._short_loads.pop(peer, None)
            peer.forget()

    def note_offer(self, request: Request, connection: Peer, message: PrefillRequest) -> None:
        """A prefix brings no logprobs, and must not pass over positions that the decode worker asks for."""
        prefix, peer = message.offer, self._peers.get(connection)
        if prefix and peer and prefix.tokens <= message.start and not request.prompt_logprobs:
            self._offers[request] = Offer(peer, message.handoff, prefix)

    def forget(self, request: Request) -> None:
        self._offers.pop(request, None)

    def match(self, request: Request, num_cached_tokens: int) -> int:
        offer = self._offers.get(request)
        return offer.prefix.tokens if offer and self._pays(offer, num_cached_tokens) else num_cached_tokens

    def start_load(self, request: Request) -> KVLoad:
        offer = self._offers[request]
        source = Source("a decode worker", offer.prefix.tokens, offer.peer.connect, partial(self._ask, offer))
        load = self.receiver.start(request, source)
        self._loads[load] = Started(offer.peer, request.num_computed_tokens, self._clock())
        return load

    def cancel(self, load: KVLoad) -> None:
        self.receiver.cancel(load)

    def poll(self) -> list[KVLoad]:
        loads = self.receiver.poll()
        for load in loads:
            if not load.done:
                self._reconsider(load, self._loads[load])
        loads += [load for load in self.receiver.poll() if load not in loads]
        for load in loads:
            if load.done:
                self._finished(load, self._loads.pop(load))
        return loads

    def tick(self) -> None:
        self.receiver.tick()
        for load, started in self._loads.items():
            if self._clock() - started.at > self._limit:
                self.receiver.cancel(load, f"it has taken {self._limit:g} s")

    def _pays(self, offer: Offer, cached: int) -> bool:
        """With a recurrent state, the bound on what is computed again holds however slow the link is."""
        end = offer.prefix.tokens
        if end <= cached or self._is_too_short(offer, cached):
            return False
        if self.receiver.is_stuck(STUCK_SECONDS) or self._is_slower(offer.peer, cached, cached, end):
            return False
        return offer.peer.is_usable

    def _is_too_short(self, offer: Offer, cached: int) -> bool:
        """The time of a short load is mostly that of asking for it, whatever its length."""
        load = self._short_loads.get(offer.peer)
        if not load or self._clock() - load.at >= TIMING_SECONDS:
            return False
        is_short = offer.prefix.known_tokens - cached <= MAX_RECOMPUTED_TOKENS
        return is_short and self._cost.prompt_seconds(cached, offer.prefix.tokens) < load.seconds

    def _is_slower(self, peer: DecodePeer, loaded: int, computed: int, end: int) -> bool:
        """Whether loading from the first position to `end` takes longer than computing from the second."""
        timing = self._timings.get(peer)
        if not timing or self._has_state or self._clock() - timing.at >= TIMING_SECONDS:
            return False
        loading = (end - loaded) * timing.token_seconds
        return 0 < self._cost.prompt_seconds(computed, end) < loading - HARMLESS_SECONDS

    def _reconsider(self, load: KVLoad, started: Started) -> None:
        """So a slow link costs a request one chunk's time, however long its prefix is."""
        self._time(load, started)
        if offer := self._offers.get(load.request):
            loaded = load.num_loaded_tokens
            # A part of a window is of no use.
            resumed = started.position if self._has_window else loaded
            if self._is_slower(offer.peer, loaded, resumed, offer.prefix.tokens):
                self.receiver.cancel(load, "that is quicker than reading the rest")

    def _ask(self, offer: Offer, order: KVOrder) -> PrefixRequest:
        return PrefixRequest(offer.handoff, offer.prefix.tokens, order)

    def _finished(self, load: KVLoad, started: Started) -> None:
        if not load.failure:
            started.peer.record_success()
            if load.num_loaded_tokens - started.position <= MAX_RECOMPUTED_TOKENS:
                self._short_loads[started.peer] = ShortLoad(self._clock() - started.at, self._clock())
        elif self._offers.pop(load.request, None):
            log.info("a prefix is computed again, because %s", load.failure.message)
        self._time(load, started)

    def _time(self, load: KVLoad, started: Started) -> None:
        tokens, now = load.num_loaded_tokens - started.position, self._clock()
        if load.bytes >= TIMED_BYTES and tokens and started.peer.is_usable:
            self._timings[started.peer] = Timing((now - started.at) / tokens, now)
