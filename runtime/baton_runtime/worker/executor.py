"""Running a step on every rank, and collecting what comes of it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from msgspec import Struct

from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput, ScheduledBatch
from baton_runtime.topology import Topology
from baton_runtime.worker.rpc import Rpc

SOLO_TRIALS = 5
TRIAL_TOKENS = 8


class ExecuteStep(Struct):
    """A DP rank's batch. The answer is a `ModelRunnerOutput`, which counts only from the output rank."""

    step: ScheduledBatch
    dp_metadata: DPMetadata | None


@dataclass(slots=True)
class InFlightStep:
    """A step that some rank has yet to finish."""

    steps: list[ScheduledBatch]
    done: Callable[["InFlightStep"], None]
    submitted: float
    began: float  # or when the step before it ended, if that was later: so no time counts twice
    missing: set[int]  # ranks
    ended: float = 0
    results: dict[int, ModelRunnerOutput] = field(default_factory=dict)  # by rank


class Executor:
    """A step is over only when every rank has finished it, so that any of them may then copy its pages.

    `launch` starts this rank's own part, and calls back from any thread.
    """

    def __init__(
        self,
        topology: Topology,
        rpc: Rpc,
        launch: Callable[[ExecuteStep, Callable[[ModelRunnerOutput], None]], None],
    ) -> None:
        self.topology, self.rpc, self._launch = topology, rpc, launch
        self._loop = asyncio.get_running_loop()
        members = [topology.ranks_of(dp_rank) for dp_rank in range(topology.dp_size)]
        self._followers = [[rank for rank in ranks if rank] for ranks in members]
        self._reporters = [ranks[-topology.attn_tp_size] for ranks in members]
        self._flights: deque[InFlightStep] = deque()

    @property
    def step_seconds(self) -> float:
        """How long the oldest step in flight has been running."""
        return time.monotonic() - self._flights[0].began if self._flights else 0

    @property
    def late_ranks(self) -> list[int]:
        return sorted(self._flights[0].missing) if self._flights else []

    def submit(self, steps: list[ScheduledBatch], done: Callable[[InFlightStep], None]) -> None:
        """Steps end in the order of submitting."""
        now, dp_metadata = time.monotonic(), DPMetadata.of(steps) if len(steps) > 1 else None
        self._flights.append(flight := InFlightStep(steps, done, now, now, set(range(self.topology.ranks))))
        for step, ranks in zip(steps, self._followers, strict=True):
            if ranks:
                self.rpc.call_each(
                    ranks, ExecuteStep(step, dp_metadata), ModelRunnerOutput, partial(self._finished, flight)
                )
        self._launch(ExecuteStep(steps[0], dp_metadata), partial(self._finished_here, flight))

    def results(self, flight: InFlightStep) -> list[ModelRunnerOutput]:
        return [flight.results[rank] for rank in self._reporters]

    async def is_finite(self, limits: EngineLimits) -> bool:
        """Whether a short prompt gives finite KV and logits. Every row must be on the scratch page."""
        count = min(TRIAL_TOKENS, limits.context_length, limits.chunk_tokens)
        tokens = [(limits.vocab_size // 4 + n) % limits.vocab_size for n in range(count)]
        step = ScheduledBatch(
            [0], [count], [count], tokens, scored=[(0, 0, tokens)] if limits.generates else []
        )
        flown: asyncio.Future[InFlightStep] = self._loop.create_future()
        self.submit([step, *(ScheduledBatch() for _ in self._followers[1:])], flown.set_result)
        return not any(extra.failure for extra in self.results(await flown)[0].extras.values())

    async def time_solo_step(self) -> float:
        """What an idle replica takes for a token. Call it first, while every row is on the scratch page."""
        steps = [
            ScheduledBatch([0], [1], [1], [0], decodes=1),
            *(ScheduledBatch() for _ in self._followers[1:]),
        ]
        flights: asyncio.Queue[InFlightStep] = asyncio.Queue()
        # As in serving, the next step is prepared while this one runs, except where it needs the token.
        ahead, ends = int(self.topology.pp_size == 1), []
        for trial in range(SOLO_TRIALS + 1 + ahead):
            self.submit(steps, flights.put_nowait)
            if trial >= ahead:
                ends.append((await flights.get()).ended)
        if ahead:
            await flights.get()
        # Not the shortest, which is too short if the end before it was seen late.
        return sorted(later - earlier for earlier, later in pairwise(ends))[1]

    def _finished_here(self, flight: InFlightStep, result: ModelRunnerOutput) -> None:
        self._loop.call_soon_threadsafe(self._finished, flight, 0, result, time.monotonic())

    def _finished(
        self, flight: InFlightStep, rank: int, result: ModelRunnerOutput, at: float | None = None
    ) -> None:
        flight.missing.remove(rank)
        flight.results[rank] = result
        flight.ended = max(flight.ended, flight.began, at or time.monotonic())
        if not flight.missing:
            self._flights.popleft()
            if self._flights:
                self._flights[0].began = max(self._flights[0].began, flight.ended)
            flight.done(flight)
