"""The real scheduler on a device that only takes time, with a simulated clock."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import NamedTuple

from baton_runtime.protocol.messages import FairShare, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler

CONTEXT = 1 << 17


class Costs(NamedTuple):
    """In microseconds. A step either reads the weights or computes, whichever takes longer."""

    weights: float
    token_beside_weights: float
    token: float
    pair: float  # of a prompt's query and a key
    key: float  # that is read from the cache
    launch: float = 0  # the least for a step with a prompt

    def seconds(self, batch):
        tokens, spans = len(batch.tokens), list(zip(batch.ends, batch.counts, strict=True))[batch.decodes :]
        linear = max(
            self.weights + self.token_beside_weights * tokens, self.weights / 8 + self.token * tokens
        )
        attention = self.pair * sum(n * (end - n / 2) for end, n in spans) + self.key * sum(batch.ends)
        return max(linear + attention, self.launch if spans else 0) / 1e6


LLAMA_8B = Costs(4170, 11, 21.7, 0.00082, 0.031)  # fitted to the steps in docs/reference/performance.md


@dataclass(eq=False)
class Call:
    request: Request
    sent_at: float
    then: object
    token_times: list[float] = field(default_factory=list)

    @property
    def ttft(self):
        return self.token_times[0] - self.sent_at

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.token_times))


class TimedWorker:
    def __init__(self, costs=LLAMA_8B, running=256, queued=4096, chunk=8192, tokens=130_000, noise=0.0):
        limits = EngineLimits(30_000, CONTEXT, tokens // 16, 16, running, queued, chunk)
        self.scheduler, self.now, self.rng = Scheduler(limits), 0.0, random.Random(0)
        self.calls, self.refused, self.batches = {}, [], []
        self.costs, self._noise, self._free_at = costs, noise, 0.0
        self._events, self._order, self._in_flight = [], count(), deque()

    def ids(self, length):
        return self.rng.choices(range(30_000), k=length)

    def send(self, prompt, output, then=None, tpot=0.1, is_refusable=True, salt=b"", **share):
        """`prompt` is its tokens or their number. `then` is called when it has finished."""
        tokens = self.ids(prompt) if isinstance(prompt, int) else prompt
        request = Request.for_generation(tokens, [], SamplingParams(output, cache_salt=salt), CONTEXT)
        request.share, request.tpot_seconds, request.is_refusable = FairShare(**share), tpot, is_refusable
        self.calls[request] = call = Call(request, self.now, then)
        if refused := self.scheduler.offer(request):
            self.scheduler.end(refused)
            self.refused.append(self.calls[refused])
        return call

    def flood(self, connections, prompt, output, **share):
        """Each connection sends its next request when the last has finished."""

        def send():
            self.send(prompt, output, lambda: self.after(0.001, send), **share)

        for _ in range(connections):
            send()

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds=1e6, until=lambda: False):
        deadline = self.now + seconds
        self._schedule()
        while self._events and self._events[0][0] <= deadline and not until():
            self.now, _, action = heapq.heappop(self._events)
            action()
            if not self._events or self._events[0][0] > self.now:
                self._schedule()
        if self._events and not until():
            self.now = deadline

    def finish(self, *calls):
        self.run(until=lambda: all(call.request.status is RequestStatus.ENDED for call in calls))

    def served(self, **share):
        """The tokens that have been computed or generated for the requests with those fields."""
        own = (r for r in self.calls if all(getattr(r.share, name) == value for name, value in share.items()))
        return sum(len(request.tokens) for request in own if self.calls[request].token_times)

    def _schedule(self):
        while scheduled := self.scheduler.schedule(self._elapsed()):
            (batch,) = scheduled.batches
            seconds = self.costs.seconds(batch) * (
                1 + self._noise * random.Random(len(self.batches)).random()
            )
            self._free_at = max(self._free_at, self.now) + seconds
            self.batches.append(batch)
            self._in_flight.append((batch, seconds, self._free_at - seconds))
            self.after(self._free_at - self.now, self._commit)
        if (delay := self.scheduler.next_step_after - self._elapsed()) > 0:
            self.after(delay + 1e-9, lambda: None)

    def _elapsed(self):
        """Of the oldest step in flight, rounded up."""
        return self.now - self._in_flight[0][2] + 1e-9 if self._in_flight else 0

    def _commit(self):
        batch, seconds, _ = self._in_flight.popleft()
        for request in self.scheduler.commit([ModelRunnerOutput([7] * len(batch.rows))], seconds).requests:
            call = self.calls[request]
            call.token_times.append(self.now)
            if request.finish and call.then:
                call.then()
