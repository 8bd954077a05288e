"""The executor: it runs a step on every rank of a replica, and collects the outputs."""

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

    batches: list[ScheduledBatch]
    done: Callable[["InFlightStep"], None]
    submitted: float
    began: float  # or when the step before it ended, if that was later: so no time counts twice
    missing: set[int]  # ranks
    ended: float = 0
    outputs: dict[int, ModelRunnerOutput] = field(default_factory=dict)  # by rank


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
        self._output_ranks = [ranks[-topology.attn_tp_size] for ranks in members]
        self._in_flight: deque[InFlightStep] = deque()

    @property
    def step_seconds(self) -> float:
        """How long the oldest step in flight has been running."""
        return time.monotonic() - self._in_flight[0].began if self._in_flight else 0

    @property
    def late_ranks(self) -> list[int]:
        return sorted(self._in_flight[0].missing) if self._in_flight else []

    def submit(self, batches: list[ScheduledBatch], done: Callable[[InFlightStep], None]) -> None:
        """Steps end in the order of submitting."""
        now, dp_metadata = time.monotonic(), DPMetadata.of(batches) if len(batches) > 1 else None
        self._in_flight.append(step := InFlightStep(batches, done, now, now, set(range(self.topology.ranks))))
        for batch, ranks in zip(batches, self._followers, strict=True):
            if ranks:
                self.rpc.call_each(
                    ranks, ExecuteStep(batch, dp_metadata), ModelRunnerOutput, partial(self._finished, step)
                )
        self._launch(ExecuteStep(batches[0], dp_metadata), partial(self._finished_here, step))

    def outputs(self, step: InFlightStep) -> list[ModelRunnerOutput]:
        return [step.outputs[rank] for rank in self._output_ranks]

    async def is_finite(self, limits: EngineLimits) -> bool:
        """Whether a short prompt gives finite KV and logits. Every row must be on the scratch page."""
        count = min(TRIAL_TOKENS, limits.context_length, limits.chunk_tokens)
        tokens = [(limits.vocab_size // 4 + n) % limits.vocab_size for n in range(count)]
        batch = ScheduledBatch(
            [0], [count], [count], tokens, prompt_logprobs=[(0, 0, tokens)] if limits.generates else []
        )
        finished: asyncio.Future[InFlightStep] = self._loop.create_future()
        self.submit([batch, *(ScheduledBatch() for _ in self._followers[1:])], finished.set_result)
        return not any(extra.failure for extra in self.outputs(await finished)[0].extras.values())

    async def time_solo_step(self) -> float:
        """What an idle replica takes for a token. Call it first, while every row is on the scratch page."""
        batches = [
            ScheduledBatch([0], [1], [1], [0], decodes=1),
            *(ScheduledBatch() for _ in self._followers[1:]),
        ]
        finished: asyncio.Queue[InFlightStep] = asyncio.Queue()
        # As in serving, the next step is prepared while this one runs, except where it needs the token.
        ahead, ends = int(self.topology.pp_size == 1), []
        for trial in range(SOLO_TRIALS + 1 + ahead):
            self.submit(batches, finished.put_nowait)
            if trial >= ahead:
                ends.append((await finished.get()).ended)
        if ahead:
            await finished.get()
        # Not the shortest, which is too short if the end before it was seen late.
        return sorted(later - earlier for earlier, later in pairwise(ends))[1]

    def _finished_here(self, step: InFlightStep, output: ModelRunnerOutput) -> None:
        self._loop.call_soon_threadsafe(self._finished, step, 0, output, time.monotonic())

    def _finished(
        self, step: InFlightStep, rank: int, output: ModelRunnerOutput, at: float | None = None
    ) -> None:
        step.missing.remove(rank)
        step.outputs[rank] = output
        step.ended = max(step.ended, step.began, at or time.monotonic())
        if not step.missing:
            self._in_flight.popleft()
            if self._in_flight:
                self._in_flight[0].began = max(self._in_flight[0].began, step.ended)
            step.done(step)
