"""The prefill role: it computes prompts for decode workers, and sends them the KV."""

from collections.abc import Callable

from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.decode_connector import DecodeConnector
from baton_runtime.kv_transfer.peers import Peer
from baton_runtime.kv_transfer.prefix_lender import PrefixLender
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.sender import KVSender, first_positions
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.handoff import HandoffRefused, PrefillRequest
from baton_runtime.protocol.images import find_misfit
from baton_runtime.protocol.messages import Failure
from baton_runtime.protocol.variants import ADAPTER, LONG
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.commit import StepOutputs
from baton_runtime.scheduler.request import PromptLogprobs, Request, RequestStatus, check_prompt
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.worker.role import LACKS_ADAPTER

SHUTTING_DOWN = Failure("draining", "it is shutting down")


class PrefillRole:
    def __init__(
        self,
        scheduler: Scheduler,
        caches: ReplicaCaches,
        staging: ReplicaStaging,
        connector: DecodeConnector,
        clock: Callable[[], float],
    ) -> None:
        self.draining = False
        self.sender = KVSender(staging, caches.has_only_windows, clock)
        self.lender = PrefixLender(caches, self.sender, self.sender.request_of)
        self._scheduler, self._connector, self._clock = scheduler, connector, clock
        self._loads: dict[Request, KVLoad] = {}

    @property
    def busy(self) -> bool:
        return bool(self.sender.handoffs)

    @property
    def kv_bytes_sent(self) -> int:
        return self.sender.bytes_sent

    @property
    def kv_bytes_received(self) -> int:
        return self._connector.bytes_loaded

    def receive(self, peer: Peer, message: Message) -> None:
        if not isinstance(message, PrefillRequest):
            self.lender.receive(peer, message)
            self._connector.receive(peer, message)
        elif (peer, message.handoff) not in self.sender.handoffs:
            self._add(peer, message)

    def lost(self, peer: Peer, reason: str) -> None:
        self.sender.lost(peer)
        self._connector.lost(peer)

    def tick(self) -> None:
        self.sender.tick()
        self._connector.tick()

    def abort_all(self) -> None:
        for handoff in list(self.sender.handoffs.values()):
            self.sender.drop(handoff, SHUTTING_DOWN)

    def on_admitted(self, admitted: list[Request]) -> None:
        for request in admitted:
            self.sender.by_request[request].admitted_at = self._clock()
            if request.status is RequestStatus.LOADING:
                self._loads[request] = self._connector.start_load(request)

    def on_interrupted(self, interrupted: list[Request]) -> None:
        for request in interrupted:
            self._connector.cancel(self._loads[request])

    def deliver(self, outputs: StepOutputs) -> None:
        for request, extra in outputs.extras.items():
            if extra.failure:
                self.sender.drop(self.sender.by_request[request], extra.failure)

    def poll(self) -> bool:
        """A request that is wholly packed needs its pages only until the copies are over."""
        loads, by_request = self._connector.poll(), self.sender.by_request
        for load in loads:
            self._scheduler.record_load(load.request, load.num_loaded_tokens)
            if load.done:
                del self._loads[load.request]
                self._scheduler.finish_load(load.request)
        running = [by_request[r] for r in self._scheduler.active() if r.status is RequestStatus.RUNNING]
        self.sender.send_computed(running)
        self.lender.poll()  # no first token waits for these
        packed = [handoff for handoff in running if handoff.packed == handoff.end]
        for handoff in packed:
            self._scheduler.end(handoff.request)
        return bool(packed) or any(load.done for load in loads)

    def pin(self, request: Request) -> None:
        self._scheduler.pin(request)

    def unpin(self, request: Request) -> None:
        self._scheduler.unpin(request)

    def end(self, request: Request) -> None:
        """The sender has dropped its handoff."""
        self._scheduler.end(request)
        self._connector.forget(request)
        if load := self._loads.get(request):
            self._connector.cancel(load)

    def _add(self, peer: Peer, message: PrefillRequest) -> None:
        request = _request_for(message)
        if failure := self._check_request(message) or self._check_room(request):
            peer.send(HandoffRefused(message.handoff, failure))
            return
        self.sender.open(peer, request, self, message.order)
        self._connector.note_offer(request, peer, message)
        if refused := self._scheduler.offer(request):
            reason = f"{len(self._scheduler.waiting) - 1} prompts are already waiting"
            self.sender.drop(self.sender.by_request[refused], Failure("overloaded", reason))

    def _check_request(self, message: PrefillRequest) -> Failure | None:
        limits, tokens = self._scheduler.limits, message.tokens
        if fault := check_prompt(tokens, limits.context_length, limits.vocab_size):
            return Failure("invalid", fault)
        if fault := find_misfit(message.images, limits.images, len(tokens)):
            return Failure("invalid", fault)
        if message.prompt_logprobs and message.prompt_logprobs[1] >= limits.vocab_size:
            return Failure("invalid", "the prompt's last token is outside the vocabulary")
        if message.variant & ADAPTER or self._scheduler.adapters.lacks(message.adapter_id):
            return LACKS_ADAPTER
        if message.variant & LONG and not limits.rope_switch:
            return Failure("invalid", "its context ends before LongRoPE's switch")
        return self.sender.check(message.order, len(tokens))

    def _check_room(self, request: Request) -> Failure | None:
        scheduler = self._scheduler
        if scheduler.dp_ranks[0].cache.pages_to_run(request.kv, len(request.tokens)) > scheduler.limits.pages:
            reason = "its KV pool cannot hold the window in the decode worker's pages"
            return Failure("handoff", f"{reason}. Give both the same --page-size, or this one more memory")
        return SHUTTING_DOWN if self.draining else None


def _request_for(message: PrefillRequest) -> Request:
    tokens, logprobs = message.tokens, None
    if message.prompt_logprobs:
        top, last = message.prompt_logprobs
        logprobs = PromptLogprobs(top, [*tokens[1:], last])
    request = Request(
        tokens,
        num_prompt_tokens=len(tokens),
        params=None,
        max_kv_tokens=len(tokens),
        images=message.images,
        variant=message.variant,
        cache_salt=message.cache_salt,
        prompt_logprobs=logprobs,
        is_probe=message.probe,
        keep_from=first_positions(message.order),
        share=message.share,
        tpot_seconds=message.tpot_seconds,
        is_refusable=not message.required,
        adapter_id=message.adapter_id,
    )
    request.kv.num_shared_tokens = message.shared_tokens
    return request
