"""`ChoiceGroup`, which starts a request's generations and merges their outputs."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial

from baton_runtime.api.errors import unavailable
from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.protocol.messages import AdapterVersion, RequestOutput
from baton_runtime.router.http.write_coalescing import WriteCoalescer
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.generation import Generation, PoolGone
from baton_runtime.router.requests.retry import RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.workers.admission import Admission
from baton_runtime.router.workers.fleet import WorkerFleet

ChoiceOutputs = list[tuple[RequestChoice, RequestOutput]]


class ChoiceGroup:
    """A request is admitted as one, however many choices it has.

    The first choice runs alone up to its first token, so a request is refused whole or served whole. The
    others then use the slots that admission control allows, or else take turns in that one. A prompt's
    further choices wait for its first, and so find the prompt in the prefix cache.
    """

    def __init__(
        self,
        fleet: WorkerFleet,
        context: RequestContext,
        admission: Admission,
        choices: list[RequestChoice],
        stats: RequestStats,
        coalescer: WriteCoalescer,
        *,
        streaming: bool,
    ) -> None:
        self._fleet, self._context, self._admission, self._choices = fleet, context, admission, choices
        self._stats, self._coalescer, self._streaming = stats, coalescer, streaming
        self._ready: deque[RequestChoice] = deque()
        self._running: dict[RequestChoice, tuple[Generation, asyncio.Task[None]]] = {}
        self._uncached = {choice for choice in choices if choice.opens_prompt}  # before their first token
        self._launcher: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()  # wakes the launcher
        self._with_output: dict[Generation, None] = {}
        self._failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._ticker: asyncio.TimerHandle | None = None
        self._has_ticked = False
        self._eager = True  # the reader has sent nothing yet, so its writes are not coalesced
        self._wake_is_due = False

    @property
    def fingerprint(self) -> str:
        return self._admission.fingerprint

    @property
    def adapter(self) -> AdapterVersion | None:
        return self._admission.adapter

    def start(self, retries: RetryBudget, *, accepted: bool, output: Sequence[int] = ()) -> None:
        """The arguments are those of the first choice's `Generation`. `close` must follow."""
        if len(self._choices) > 1:
            self._launcher = self._loop.create_task(self._launch_further_choices(retries.grammar_field))
        if self._choices:
            self._launch(self._choices[0], retries, accepted=accepted, output=output)

    def tick_every(self, seconds: float) -> None:
        """That often, `take` returns nothing rather than wait. A timeout on each wait would cost far more."""

        def tick() -> None:
            self._has_ticked = True
            self._wake()
            self.tick_every(seconds)

        self._ticker = self._loop.call_later(seconds, tick)

    async def take(self, *, eager: bool) -> ChoiceOutputs:
        """What came since the last call, with one `RequestOutput` for each choice that has any."""
        while not self._with_output:
            if self._failure:
                raise self._failure
            if self._has_ticked:
                self._has_ticked = False
                return []
            self._eager, self._reader = eager, self._loop.create_future()
            await self._reader
        generations, self._with_output = self._with_output, {}
        return [(generation.choice, output) for generation in generations if (output := generation.take())]

    def untaken(self) -> ChoiceOutputs:
        return [(each.choice, output) for each in self._with_output if (output := each.peek())]

    def stop(self, choice: RequestChoice) -> None:
        if choice in self._running:
            _, task = self._running[choice]
            task.cancel()

    def close(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        if self._launcher:
            self._launcher.cancel()
        for _, task in self._running.values():
            task.cancel()

    def _launch(
        self, choice: RequestChoice, retries: RetryBudget, *, accepted: bool, output: Sequence[int] = ()
    ) -> None:
        generation = Generation(
            self._fleet,
            self._context,
            self._admission,
            choice,
            retries,
            self._stats,
            self._on_output,
            accepted=accepted,
            output=output,
        )
        task = self._loop.create_task(generation.run())
        task.add_done_callback(partial(self._on_done, choice))
        self._running[choice] = generation, task
        self._admission.count_choices(len(self._running))

    async def _launch_further_choices(self, grammar_field: str | None) -> None:
        while self._ready or self._uncached:
            if self._ready and (not self._running or (self._has_slot() and not self._sends_images())):
                self._launch(self._ready.popleft(), RetryBudget(grammar_field), accepted=True)
                await asyncio.sleep(0)  # it takes its slot, and other requests have their turn
            else:
                self._changed.clear()
                await self._changed.wait()

    def _has_slot(self) -> bool:
        return self._fleet.admission.has_slot_for_choice(self._admission, len(self._running))

    def _sends_images(self) -> bool:
        """Each choice's message has a copy of them, which waits in the router until a worker reads it."""
        return bool(self._choices[0].images) and not all(each.started for each, _ in self._running.values())

    def _on_prompt_cached(self, choice: RequestChoice) -> None:
        """That prompt's other choices go next."""
        self._uncached.remove(choice)
        if choice.index == 0:
            self._ready += [other for other in self._choices if other in self._uncached]
        end = choice.index + 1
        while end < len(self._choices) and not self._choices[end].opens_prompt:
            end += 1
        self._ready.extendleft(reversed(self._choices[choice.index + 1 : end]))

    def _on_output(self, generation: Generation, urgent: bool) -> None:
        self._with_output[generation] = None
        if self._launcher:
            if generation.started and generation.choice in self._uncached:
                self._on_prompt_cached(generation.choice)
            if self._ready:
                self._changed.set()
        if urgent or self._eager:
            self._wake()
        elif not self._wake_is_due:
            self._wake_is_due = True
            self._coalescer.schedule(self._wake)

    def _on_done(self, choice: RequestChoice, task: asyncio.Task[None]) -> None:
        del self._running[choice]
        self._admission.count_choices(len(self._running))
        self._changed.set()
        if not task.cancelled() and (failure := task.exception()):
            if isinstance(failure, PoolGone) and choice.index > 0 and self._streaming:
                # The handler would start the request again, but the client already has a part of it.
                failure = unavailable("the model was replaced before all of the choices had begun")
            self._failure = self._failure or failure
            self.close()
            self._wake()

    def _wake(self) -> None:
        self._wake_is_due = False
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
