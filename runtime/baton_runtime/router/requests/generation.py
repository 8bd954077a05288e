"""One choice's tokens, over as many attempts as it takes."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.load import Role
from baton_runtime.protocol.block_hash import keyed, prefix_hashes, salted
from baton_runtime.protocol.messages import GenerateRequest, RequestOutput
from baton_runtime.protocol.variants import marked, variant_of
from baton_runtime.router.requests.retry import DEATHS, RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.routing import Admission, Dispatcher, Route, unavailable

log = logging.getLogger(__name__)

RESUME_WAIT_SECONDS = 120.0  # long enough for a worker to restart
SUSPECT_WAIT_SECONDS = 600.0  # for a spare worker, and behind other suspects. OpenAI's clients wait as long
FIRST_BACKOFF_SECONDS = 0.02
MAX_BACKOFF_SECONDS = 1.0
# A worker refuses at once, so it had accepted an attempt that it kept for this long.
ACCEPTED_AFTER_SECONDS = 1.0
# A worker last heard this long before an attempt was sent had missed a report: it was already gone.
UNHEARD_SECONDS = 0.6
# A transfer can fail this long before the router hears that its source has died.
NOTICE_SECONDS = 0.1
# Causes whose details no client hears, and that the loss of a link has not logged already.
_LOGGED = ("handoff", "prefill_lost", "mismatch", "non_finite")


class PoolGone(Exception):
    """Only workers of another fingerprint are left for a choice, and its request can still start afresh."""


class Generation:
    """Runs in a task of its own from creation to `close`, so a slow reader holds up no worker or resume.

    What such a reader costs is `_output`, which the context's length bounds. `on_news` is called when there
    is something to `take` where there was nothing; and, as urgent, at the first and the last token.

    A `follower` belongs to a request that a worker has already accepted, so it is never turned away.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        record: RequestStats,
        admission: Admission,
        choice: RequestChoice,
        setbacks: RetryBudget,
        on_news: Callable[["Generation", bool], None],
        *,
        follower: bool,
    ) -> None:
        self.choice = choice
        self.started = False
        self._dispatcher, self._record, self._admission = dispatcher, record, admission
        self._prompt, self._params = choice.prompt, choice.params
        self._on_news, self._follower = on_news, follower
        self._output: list[int] = []
        self._taken = 0
        self._news: RequestOutput | None = (
            None  # the first since the last `take`, to which later ones are added
        )
        self._loop = asyncio.get_running_loop()
        self._prefill_claim: tuple[RemoteWorker, Sequence[int]] | None = None
        self._ended: asyncio.Future[tuple[str, str] | None] = self._loop.create_future()
        self._setbacks = setbacks
        self._waiting_since = time.monotonic()
        self._heard_after = 0.0  # a worker that has said nothing since may have gone with the last one
        self._workers: list[RemoteWorker] = []  # of this attempt
        self._shared: set[RemoteWorker] = set()  # those that had other requests at its start or its end
        self._quarantined: set[RemoteWorker] = set()  # those that it has to itself, as a suspect
        self.task = self._loop.create_task(self._run())

    def take(self) -> RequestOutput | None:
        """All that came since the last call, as one `RequestOutput`."""
        news, self._news = self._news, None
        if news:
            news.tokens, self._taken = self._output[self._taken :], len(self._output)
        return news

    def peek(self) -> RequestOutput | None:
        if self._news:
            self._news.tokens = self._output[self._taken :]
        return self._news

    def on_output(self, output: RequestOutput) -> None:
        self._output += output.tokens
        if self._quarantined and not self._setbacks.endangered(len(self._output)):
            self._leave_quarantine()
        if self._news is None:
            if output.tokens or not output.failure:
                self._news = output
                self._on_news(self, False)
        elif output.scores:
            self._news.scores = self._news.scores or []
            self._news.scores += output.scores
        if output.start:
            opens_prompt = self.choice.opens_prompt and not self.started
            self._record.started(output.start, len(self._prompt) if opens_prompt else 0)
            self._release_prefill()
            if not self.started:
                self.started = True
                self._on_news(self, True)
        if output.finish:
            if self._news:
                self._news.finish = output.finish
            self._end(None)
            self._on_news(self, True)
        elif output.failure:
            self._end((output.failure.code, output.failure.message))

    def on_link_lost(self, reason: str) -> None:
        self._end(("decode_lost", reason))

    def _end(self, failure: tuple[str, str] | None) -> None:
        if not self._ended.done():
            self._shared.update(worker for worker in self._workers if worker.requests > 1)
            self._ended.set_result(failure)

    async def _run(self) -> None:
        self._admission.close()  # in the same turn of the loop as the first attempt takes its place
        avoid: set[RemoteWorker] = set()
        refused: set[RemoteWorker] = set()
        # Attempts that a worker took on. Having been held counts as one, so that no 429 ends a long wait.
        accepted = int(self._follower or self._record.held_seconds is not None)
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            known = keyed(self._prompt + self._output, self.choice.images)
            variant = variant_of(self._params.adapter, len(known), self._admission.rope_switch)
            digests = cache(partial(prefix_hashes, salted(marked(known, variant), self._params.cache_salt)))
            route = await self._find_route(digests, avoid, None if accepted else refused)
            sent_at, before = time.monotonic(), len(self._output)
            failure = await self._attempt(route, digests, accepted)
            if failure is None or self._finish_if_complete():
                return
            cause, message = failure
            culprit = route.decode
            if route.prefill and cause in ("prefill_lost", "handoff"):
                culprit = route.prefill
                if cause == "handoff" and await _has_died(culprit):
                    cause = "prefill_lost"
            reached = sent_at - culprit.heard_at < UNHEARD_SECONDS
            if cause in _LOGGED:
                log.warning(
                    "request %s failed on %s: %s", self._record.request_id, route.decode.name, message
                )
            alone = culprit not in self._shared
            self._setbacks.add(cause, message, generated=len(self._output), reached=reached, alone=alone)

            progressed = len(self._output) > before
            kept = progressed or time.monotonic() - sent_at > ACCEPTED_AFTER_SECONDS
            turned_away = cause == "overloaded" or (cause == "draining" and not kept) or not reached
            avoid.add(culprit)
            if progressed or not turned_away:
                accepted += 1
                self._waiting_since = time.monotonic()
                self._record.resumes.append(cause)
            if cause == "overloaded" and not accepted:
                refused.add(route.decode)
                self._waiting_since = time.monotonic()
            elif cause in DEATHS and reached:
                self._heard_after = await self._dispatcher.quarantine.settle()
            else:
                backoff = FIRST_BACKOFF_SECONDS if progressed else min(2 * backoff, MAX_BACKOFF_SECONDS)
                await asyncio.sleep(backoff)

    async def _find_route(
        self,
        digests: Callable[[int], Sequence[int]],
        avoid: set[RemoteWorker],
        refused: set[RemoteWorker] | None,
    ) -> Route:
        dispatcher, fingerprint = self._dispatcher, self._admission.fingerprint
        generated, has_salt = len(self._output), bool(self._params.cache_salt)
        endangered = self._setbacks.endangered(generated)
        patience = SUSPECT_WAIT_SECONDS if endangered else RESUME_WAIT_SECONDS
        wake_by = time.monotonic() + dispatcher.hold_timeout

        def allowed(role: Role, workers: list[RemoteWorker]) -> list[RemoteWorker]:
            workers = [worker for worker in workers if worker.heard_at > self._heard_after]
            return dispatcher.quarantine.places(workers) if role in endangered else workers

        while time.monotonic() <= self._waiting_since + patience:
            route = dispatcher.route(
                fingerprint,
                digests,
                prompt_tokens=len(self._prompt) + generated,
                total_tokens=len(self._prompt) + self._params.max_tokens,
                salted=has_salt,
                allowed=allowed,
                avoid=avoid,
                refused=refused,
            )
            if route:  # a suspect is shown to no worker that it can do without
                return (
                    Route(route.decode, None) if endangered and not route.decode.info.needs_prefill else route
                )
            pools = dispatcher.pools(has_salt)
            if pools and fingerprint not in pools and not generated:
                if self._follower and self._record.stream:  # what was streamed cannot start afresh
                    raise unavailable("the model was replaced before all of the choices had begun")
                raise PoolGone
            if not pools and dispatcher.can_wake() and time.monotonic() < wake_by:
                self._waiting_since = time.monotonic()
            await dispatcher.wait_for_worker(MAX_BACKOFF_SECONDS)
        raise self._setbacks.why_unplaced(patience, generated)

    async def _attempt(
        self, route: Route, digests: Callable[[int], Sequence[int]], number: int
    ) -> tuple[str, str] | None:
        """The cause and the message of its failure, if it fails."""
        decode, prefill = route
        message = GenerateRequest(
            id=0,
            prompt=self._prompt,
            params=self._params,
            output=self._output,
            attempt=number,
            prefill=prefill.address if prefill else None,
            prefill_swamped=bool(prefill and prefill.swamped),
            images=self.choice.images,
        )
        self._record.placed(decode.info.pod, prefill.info.pod if prefill else None)
        self._ended = self._loop.create_future()
        sent = decode.generate(message, self)  # first, since a long prompt's digests may be yet to compute
        tokens = len(self._prompt) + len(self._output)
        decode.claim(digests(decode.info.block_tokens), tokens)
        if prefill and (decode.info.needs_prefill or not message.prefill_swamped):
            self._prefill_claim = prefill, digests(prefill.info.block_tokens)
            prefill.claim(self._prefill_claim[1], tokens)
        self._workers = [worker for worker in route if worker]
        self._shared = {worker for worker in self._workers if worker.requests > 1}
        endangered = self._setbacks.endangered(len(self._output))
        self._quarantined = {worker for worker in self._workers if worker.info.role in endangered}
        self._dispatcher.quarantine.occupied |= self._quarantined
        try:
            return await self._ended
        finally:
            self._leave_quarantine()
            decode.abort(sent)
            decode.release(digests(decode.info.block_tokens))
            self._release_prefill()

    def _leave_quarantine(self) -> None:
        self._dispatcher.quarantine.occupied -= self._quarantined
        self._quarantined = set()

    def _release_prefill(self) -> None:
        if self._prefill_claim:
            (worker, digests), self._prefill_claim = self._prefill_claim, None
            worker.release(digests)

    def _finish_if_complete(self) -> bool:
        """A worker can be lost between its last token and its word that it was the last."""
        stopped = bool(self._output) and self._output[-1] in self._params.stop_token_ids
        if stopped or len(self._output) >= self._params.max_tokens > 0:
            self.on_output(RequestOutput(0, [], "stop" if stopped else "length"))
            return True
        return False


async def _has_died(worker: RemoteWorker) -> bool:
    await asyncio.wait([worker.gone], timeout=NOTICE_SECONDS)
    return not worker.load.draining and (not worker.live or worker.quiet)
