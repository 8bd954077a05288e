"""The generation of one choice: its tokens, over as many attempts as it takes."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec.structs import replace

from baton_runtime.api.chat.thinking_budget import ThinkingBudget
from baton_runtime.api.errors import unavailable
from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.load import Role
from baton_runtime.protocol.block_hash import prefix_hashes, salt_with_adapter, with_image_keys, with_salt
from baton_runtime.protocol.messages import FirstTokenStats, GenerateRequest, RequestOutput
from baton_runtime.protocol.variants import variant_of, with_variant
from baton_runtime.router.requests.attempt import Attempt, AttemptFailure
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.retry import DEATHS, RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.workers.admission import Admission
from baton_runtime.router.workers.fleet import WorkerFleet
from baton_runtime.router.workers.placement import BlockHashes
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.routing import Route, RouteQuery

log = logging.getLogger(__name__)

RESUME_WAIT_SECONDS = 120.0  # long enough for a worker to restart
SUSPECT_WAIT_SECONDS = 600.0  # for a spare worker, and behind other suspects. OpenAI's clients wait as long
FIRST_BACKOFF_SECONDS = 0.02
MAX_BACKOFF_SECONDS = 1.0
# Causes that are logged here, since neither the client nor the connection reports their details.
_LOGGED = ("handoff", "prefill_lost", "mismatch", "non_finite")
_LOST = (*DEATHS, "handoff")


class PoolGone(Exception):
    """No worker has its fingerprint and its adapter's version any more, and the choice has no output yet."""


class Generation:
    """`run` belongs in a task of its own, so that a slow reader delays no worker and no retry.

    Such a reader costs only `_tokens`, which the context length bounds. `notify` is called when there is
    something to `take` where there was nothing, and with `urgent` true at the first and the last token.

    A request that the service has already `accepted` is never refused with a 429. `output` is what it
    generated under another router, and is not given out again.
    """

    def __init__(
        self,
        fleet: WorkerFleet,
        context: RequestContext,
        admission: Admission,
        choice: RequestChoice,
        retries: RetryBudget,
        stats: RequestStats,
        notify: Callable[["Generation", bool], None],
        *,
        accepted: bool,
        output: Sequence[int] = (),
    ) -> None:
        self.choice = choice
        self.started = bool(output)  # it has had its first token
        self._fleet, self._context, self._admission = fleet, context, admission
        self._retries, self._stats, self._notify = retries, stats, notify
        self._params = replace(
            choice.params,
            adapter=admission.adapter_number,
            adapter_id=admission.adapter_id,
            cache_salt=admission.determinism.cache_salt(context.cache_key.salt),
        )
        self._tokens = list(output)
        self._taken = len(output)
        self._pending: RequestOutput | None = None  # the first since `take`; later ones are merged into it
        self._attempt: Attempt | None = None
        self._budget = choice.thinking_budget  # until the thinking is known to be over
        self._accepted_attempts = int(accepted)
        self._avoid: set[RemoteWorker] = set()  # those that it has failed on
        self._refused: set[RemoteWorker] = set()  # those whose queue was full
        self._backoff = FIRST_BACKOFF_SECONDS
        self._waiting_since = time.monotonic()
        self._heard_after = 0.0  # a worker that has been silent since then may have died with the last one

    async def run(self) -> None:
        self._admission.stop_reserving()  # the first attempt claims a worker in this same turn of the loop
        if self._finish_if_complete():
            return
        while True:
            generated, block_hashes = len(self._tokens), self._block_hashes()
            suspected = self._retries.suspected_roles(generated)
            route = await self._find_route(block_hashes, suspected)
            self._admission.note_route(route)
            if (
                self._admission.determinism.why_not
                and self._params.cache_salt != self._context.cache_key.salt
            ):
                self._params = replace(self._params, cache_salt=self._context.cache_key.salt)
                block_hashes = self._block_hashes()
            self._stats.routed(
                self.choice.index, route.decode.info.pod, route.prefill.info.pod if route.prefill else None
            )
            self._stats.routed_to(route.decode.revision, route.prefill.revision if route.prefill else "")
            attempt = self._attempt = Attempt(self._fleet, route, suspected)
            ended_well = await attempt.run(self._message(route), block_hashes, self)
            if (ended_well and not attempt.interrupted) or self._finish_if_complete():
                return
            if attempt.interrupted:
                self._accepted_attempts += 1
                self._waiting_since = time.monotonic()
                continue
            progressed = len(self._tokens) > generated
            failure = await attempt.diagnose(progressed=progressed)
            self._count_failure(route, failure)
            await self._wait_to_retry(failure, progressed)

    def _block_hashes(self) -> BlockHashes:
        """Of the prompt and the output so far. They are computed only if routing or a claim needs them."""
        keys = with_image_keys(self.choice.prompt + self._tokens, self.choice.images)
        params = self._params
        variant = variant_of(params.adapter, len(keys), self._admission.rope_switch)
        salt = salt_with_adapter(params.cache_salt, params.adapter_id)
        keys = with_salt(with_variant(keys, variant), salt)
        return cache(partial(prefix_hashes, keys))

    async def _find_route(self, block_hashes: BlockHashes, suspected: set[Role]) -> Route:
        fleet, generated, determinism = self._fleet, len(self._tokens), self._admission.determinism

        def allowed(role: Role, workers: list[RemoteWorker]) -> list[RemoteWorker]:
            workers = [worker for worker in workers if worker.heard_at > self._heard_after]
            return fleet.quarantine.allowed(workers) if role in suspected else workers

        query = RouteQuery(
            self._admission.fingerprint,
            block_hashes,
            prompt_tokens=len(self.choice.prompt) + generated,
            total_tokens=len(self.choice.prompt) + self._params.max_tokens,
            allowed=allowed,
            avoid=self._avoid,
            refused=None if self._accepted_attempts else self._refused,
            may_displace=lambda workers: fleet.admission.may_displace(workers, self._admission.share, 0),
            adapter_id=self._params.adapter_id,
            key=self._context.routing_key,
            numerics="" if determinism.why_not else determinism.numerics,
        )
        timeout = SUSPECT_WAIT_SECONDS if suspected else RESUME_WAIT_SECONDS
        hold_until = time.monotonic() + fleet.hold_queue.timeout
        while time.monotonic() <= self._waiting_since + timeout:
            if route := fleet.selector.route(self._context, query):
                # A suspect is kept from any worker that it can do without.
                return (
                    Route(route.decode, None) if suspected and not route.decode.info.needs_prefill else route
                )
            pools = fleet.pools.serving(self._context.worker_features)
            if pools and query.fingerprint not in pools and not generated:
                raise PoolGone
            if (pool := pools.get(query.fingerprint)) and all(
                query.adapter_id in w.adapters.lost for w in pool
            ):
                fact = "this request's version of the adapter is on no worker any more, nor at its source"
                raise unavailable(f"{fact}; send it again", "adapter_failed") if generated else PoolGone
            if not pools and fleet.pools.wake_failure and not generated:
                raise fleet.pools.why_none_serves()
            if not pools and fleet.hold_queue.can_scale_from_zero() and time.monotonic() < hold_until:
                self._waiting_since = time.monotonic()
            await fleet.hold_queue.hold_until_report(MAX_BACKOFF_SECONDS)
        raise self._retries.why_unrouted(timeout, generated)

    def _message(self, route: Route) -> GenerateRequest:
        return GenerateRequest(
            id=0,
            prompt=self.choice.prompt,
            params=self._params,
            output=self._tokens,
            attempt=self._accepted_attempts,
            prefill=route.prefill.address if route.prefill else None,
            prefill_overloaded=bool(route.prefill and route.prefill.overloaded),
            several_prefills=route.several_prefills,
            images=self.choice.images,
            share=self._context.share,
            tpot_seconds=self._context.tpot_seconds,
        )

    def _finish_if_complete(self) -> bool:
        """A worker can be lost after its last token, and before it says that this was the last."""
        stopped = bool(self._tokens) and self._tokens[-1] in self._params.stop_token_ids
        if stopped or len(self._tokens) >= self._params.max_tokens > 0:
            self._pending = self._pending or RequestOutput(0, [])
            self._pending.finish = "stop" if stopped else "length"
            self._notify(self, True)
            return True
        return False

    def _count_failure(self, route: Route, failure: AttemptFailure) -> None:
        """Raises the client's error if there is to be no further attempt."""
        cause, message = failure.cause, failure.message
        if cause in _LOGGED:
            log.warning("request %s failed on %s: %s", self._context.id, route.decode.name, message)
        if cause in _LOST and failure.was_delivered:
            self._stats.lost_on += (failure.failed_worker.revision,)
        generated = len(self._tokens)
        self._retries.add(
            cause,
            message,
            generated=generated,
            was_delivered=failure.was_delivered,
            was_only_request=failure.was_only_request,
        )
        self._avoid.add(failure.failed_worker)
        if failure.accepted:
            self._accepted_attempts += 1
            self._waiting_since = time.monotonic()
            self._stats.resumed(self.choice.index, cause)

    async def _wait_to_retry(self, failure: AttemptFailure, progressed: bool) -> None:
        if failure.cause == "overloaded" and not self._accepted_attempts:  # try the next worker at once
            self._refused.add(failure.failed_worker)
            self._fleet.admission.note_refusal(self._admission.share)
            self._waiting_since = time.monotonic()
        elif failure.cause in DEATHS and failure.was_delivered:
            self._heard_after = await self._fleet.quarantine.settle()
        else:
            doubled = min(2 * self._backoff, MAX_BACKOFF_SECONDS)
            self._backoff = FIRST_BACKOFF_SECONDS if progressed else doubled
            await asyncio.sleep(self._backoff)

    def on_output(self, output: RequestOutput) -> None:
        """The decode worker's connection calls this, once for each step."""
        attempt = self._attempt
        assert attempt
        closer = self._cut_at_budget(self._budget, output) if self._budget else []
        self._tokens += output.tokens
        if attempt.quarantined and not self._retries.suspected_roles(len(self._tokens)):
            attempt.leave_quarantine()
        if self._pending is None:
            if output.tokens or not output.failure:
                self._pending = output
                self._notify(self, False)
        elif output.logprobs:
            self._pending.logprobs = self._pending.logprobs or []
            self._pending.logprobs += output.logprobs
        if output.start:
            attempt.on_first_token(output.start)
            self._on_first_token(output.start, attempt)
        if output.finish:
            if self._pending:
                self._pending.finish = output.finish
            attempt.on_finish()
            self._notify(self, True)
        elif output.failure:
            attempt.on_failure(output.failure)
        elif closer:
            self._tokens += closer
            attempt.interrupt()

    def _cut_at_budget(self, budget: ThinkingBudget, output: RequestOutput) -> list[int]:
        """The closing marker, if the thinking must end in `output`, which then loses all after that place.

        The next attempt resumes after the marker, as if the model had written it. So workers need know
        nothing of budgets, and the place does not depend on how many drafts a step accepted.
        """
        known = len(self._tokens)
        for kept in range(max(budget.tokens - known, 1), len(output.tokens) + (not output.finish)):
            if (closer := budget.closer_after(self._tokens + output.tokens[:kept])) is None:
                continue
            self._budget = None
            if not closer or known + kept + len(closer) >= self._params.max_tokens:
                break
            output.tokens, output.finish, output.failure = output.tokens[:kept], None, None
            output.logprobs = output.logprobs and output.logprobs[:kept]
            return closer
        return []

    def on_connection_lost(self, reason: str) -> None:
        assert self._attempt
        self._attempt.on_connection_lost(reason)

    def _on_first_token(self, start: FirstTokenStats, attempt: Attempt) -> None:
        """Of an attempt. A prompt's tokens count once, however many choices and attempts it has."""
        prompt_tokens = len(self.choice.prompt) if self.choice.opens_prompt and not self.started else 0
        self._stats.first_token(self.choice.index, start, *attempt.known.explain(start, prompt_tokens))
        if not self.started:
            self.started, self.choice.cached_tokens = True, min(start.cached_tokens, prompt_tokens)
            self._notify(self, True)

    def take(self) -> RequestOutput | None:
        """All that came since the last call, as one `RequestOutput`."""
        output, self._pending = self._pending, None
        if output:
            output.tokens, self._taken = self._tokens[self._taken :], len(self._tokens)
        return output

    def peek(self) -> RequestOutput | None:
        if self._pending:
            self._pending.tokens = self._tokens[self._taken :]
        return self._pending
