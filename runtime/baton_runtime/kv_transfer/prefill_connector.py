"""A decode worker's KV connector, which decides whether to load a prompt's KV from a prefill worker."""

from collections.abc import Callable
from functools import partial

from baton_runtime.kv_cache.states import END_MARGIN, SNAPSHOT_TOKENS
from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.peers import Connect
from baton_runtime.kv_transfer.receiver import KVReceiver, Source, Timeout
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.snapshot_loader import SnapshotLoader
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.handoff import KVOrder, PrefillRequest, PrefixOffer
from baton_runtime.protocol.messages import Failure, LocalReason
from baton_runtime.scheduler.request import Request

# A step is bound by reading the weights up to about this many tokens, so fewer cost the other streams little.
MIN_HANDOFF_TOKENS = 128
# A snapshot lies up to this far before the end of the text that it was taken for. A short turn of a chat
# should not need a handoff for that, in which the whole state travels both ways.
SNAPSHOT_LAG = SNAPSHOT_TOKENS + END_MARGIN

NO_PREFILL_WORKER = Failure("handoff", "no prefill worker is ready, and disaggregate is `always`")


def handoff_receiver(
    staging: ReplicaStaging, options: EngineOptions, clock: Callable[[], float]
) -> KVReceiver:
    """A decode worker's, which reads from prefill workers."""
    connecting = Timeout(options.disaggregation_bootstrap_timeout, "--disaggregation-bootstrap-timeout")
    waiting = Timeout(options.disaggregation_waiting_timeout, "--disaggregation-waiting-timeout")
    return KVReceiver(staging, connecting, waiting, clock)


class PrefillConnector:
    """It loads the KV of all but a request's last token, whose logits the decode worker needs itself."""

    def __init__(
        self,
        staging: ReplicaStaging,
        receiver: KVReceiver,
        snapshots: SnapshotLoader,
        connect: Connect,
        options: EngineOptions,
    ) -> None:
        self._receiver, self._snapshots = receiver, snapshots
        self._staging, self._connect, self._required = staging, connect, options.disaggregate == "always"
        dp_size, has_state = len(staging.members), any(staging.state_layout)
        # A prompt of any length takes all DP ranks out of their CUDA graphs.
        self._min_tokens = MIN_HANDOFF_TOKENS if dp_size == 1 else 1
        self._lag = SNAPSHOT_LAG if has_state and dp_size == 1 else 0

    @property
    def bytes_loaded(self) -> int:
        return self._receiver.bytes_received

    def match(self, request: Request, num_cached_tokens: int) -> int:
        reason = self._reason_to_compute(request, num_cached_tokens)
        return num_cached_tokens if reason else len(request.tokens) - 1

    def local_reason(self, request: Request) -> LocalReason:
        reason = self._reason_to_compute(request, request.num_cached_tokens)
        assert reason, "it would have loaded them"
        return reason

    def start_load(self, request: Request) -> KVLoad:
        if not (address := request.prefill.address):
            return self._receiver.start(request, NO_PREFILL_WORKER)
        connect, ask = partial(self._connect, address), partial(self._ask, request)
        on_whole = partial(self._snapshots.start, request) if request.kv.state else None
        source = Source(f"prefill worker {address}", len(request.tokens) - 1, connect, ask, on_whole)
        return self._receiver.start(request, source)

    def cancel(self, load: KVLoad) -> None:
        self._receiver.cancel(load)

    def poll(self) -> list[KVLoad]:
        loads = self._receiver.poll()
        return self._snapshots.take_own(loads) if loads else loads

    def tick(self) -> None:
        self._receiver.tick()

    def _ask(self, request: Request, order: KVOrder) -> PrefillRequest:
        (first, *later), logprobs = order.segments, request.prompt_logprobs
        return PrefillRequest(
            order.handoff,
            request.tokens[:-1],
            first.start,
            order.max_chunk_tokens,
            first.parts,
            first.token_bytes,
            required=self._required or request.is_probe,
            probe=request.is_probe,
            prompt_logprobs=(logprobs.top, request.tokens[-1]) if logprobs else None,
            images=request.images,
            variant=request.variant,
            cache_salt=request.cache_salt,
            later_segments=tuple(later),
            state_pieces=order.state_pieces,
            max_tokens_beside_state=order.max_tokens_beside_state,
            share=request.share,
            tpot_seconds=request.tpot_seconds,
            adapter_id=request.adapter_id,
            offer=self._offer(request),
            shared_tokens=request.kv.num_shared_tokens,
        )

    def _offer(self, request: Request) -> PrefixOffer | None:
        """Pages without the drafter's KV would spread through the prefill worker's cache, and spoil drafts.

        They are offered only with a state, which cannot be cut short.
        """
        kv, size = request.kv, self._staging.page_size
        tokens = paged = kv.num_resumable_tokens
        if kv.state:
            paged = kv.tables[0].cached * size
        elif request.draft_kv_gap is not None:
            tokens = paged = min(tokens, request.draft_kv_gap)
        return PrefixOffer(tokens, paged + size) if tokens else None

    def _reason_to_compute(self, request: Request, cached: int) -> LocalReason | None:
        if request.prefill.lacks_adapter:
            return "no_prefill"
        if self._required or request.is_probe:
            return None
        if not request.prefill.address:
            return "no_prefill"
        needs_encoder = bool(request.images) and request.images[-1].end > cached
        least = self._min_tokens + (self._lag if cached else 0)
        if len(request.tokens) - 1 - cached < least and not needs_encoder:
            return "cheaper"
        return "swamped" if request.prefill.avoid else None
