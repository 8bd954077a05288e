"""All the choices of one request, and when each may run."""

import asyncio
from collections import deque

from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.protocol.messages import RequestOutput
from baton_runtime.router.http.write_coalescing import WriteCoalescer
from baton_runtime.router.requests.generation import Generation
from baton_runtime.router.requests.retry import RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.workers.routing import Admission, Dispatcher


class ChoiceGroup:
    """A request holds one place in the workers' queues, however many choices it has.

    The first choice runs alone up to its first token, so a request is refused whole or served whole. The
    others then take the running slots that nobody else wants, or else take turns in that one place. A
    prompt's further choices wait for its first, and so find it in the prefix cache.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        pacer: WriteCoalescer,
        record: RequestStats,
        admission: Admission,
        choices: list[RequestChoice],
        setbacks: RetryBudget,
    ) -> None:
        self._dispatcher, self._pacer, self._record, self._admission = dispatcher, pacer, record, admission
        self._choices = choices
        self._ready: deque[RequestChoice] = deque()
        self._running: dict[RequestChoice, Generation] = {}
        self._unopened: set[RequestChoice] = {choice for choice in choices if choice.opens_prompt}
        self._news: dict[Generation, None] = {}
        self._failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._eager = True  # the reader has sent nothing yet, so it is not paced
        self._paced = False
        self._changed = asyncio.Event()
        self._launching = self._loop.create_task(self._launch_followers()) if len(choices) > 1 else None
        self._launch(choices[0], setbacks)

    async def take(self, *, eager: bool) -> list[tuple[RequestChoice, RequestOutput]]:
        """What came since the last call, with one `RequestOutput` for each choice that has any."""
        while not self._news:
            if self._failure:
                raise self._failure
            self._eager, self._reader = eager, self._loop.create_future()
            await self._reader
        news, self._news = self._news, {}
        return [(generation.choice, output) for generation in news if (output := generation.take())]

    def untaken(self) -> list[tuple[RequestChoice, RequestOutput]]:
        return [(generation.choice, output) for generation in self._news if (output := generation.peek())]

    def stop(self, choice: RequestChoice) -> None:
        if generation := self._running.get(choice):
            generation.task.cancel()

    def close(self) -> None:
        if self._launching:
            self._launching.cancel()
        for generation in self._running.values():
            generation.task.cancel()

    def _launch(self, choice: RequestChoice, setbacks: RetryBudget) -> None:
        generation = self._running[choice] = Generation(
            self._dispatcher,
            self._record,
            self._admission,
            choice,
            setbacks,
            self._on_news,
            follower=choice.index > 0,
        )
        generation.task.add_done_callback(lambda task: self._on_done(choice, task))

    async def _launch_followers(self) -> None:
        while self._ready or self._unopened:
            if self._ready and (not self._running or (self._has_spare_slot() and not self._sends_images())):
                self._launch(self._ready.popleft(), RetryBudget())
                await asyncio.sleep(0)  # it takes its slot, and other requests have their turn
            else:
                self._changed.clear()
                await self._changed.wait()

    def _has_spare_slot(self) -> bool:
        workers = self._dispatcher.pools().get(self._admission.fingerprint, [])
        pool = [worker for worker in workers if not worker.quiet]
        taken = max(sum(worker.requests for worker in pool), len(self._running))
        return taken < sum(worker.info.max_running for worker in pool)

    def _sends_images(self) -> bool:
        """Each choice's message has a copy of them, which waits in the router until a worker reads it."""
        return bool(self._choices[0].images) and not all(each.started for each in self._running.values())

    def _open(self, choice: RequestChoice) -> None:
        """Its prompt is now cached, so that prompt's other choices go next."""
        self._unopened.remove(choice)
        if choice.index == 0:
            self._ready += [other for other in self._choices if other in self._unopened]
        end = choice.index + 1
        while end < len(self._choices) and not self._choices[end].opens_prompt:
            end += 1
        self._ready.extendleft(reversed(self._choices[choice.index + 1 : end]))

    def _on_news(self, generation: Generation, urgent: bool) -> None:
        self._news[generation] = None
        if self._launching:
            if generation.started and generation.choice in self._unopened:
                self._open(generation.choice)
            if self._ready:
                self._changed.set()
        if urgent or self._eager:
            self._wake()
        elif not self._paced:
            self._paced = True
            self._pacer.schedule(self._wake)

    def _on_done(self, choice: RequestChoice, task: asyncio.Task[None]) -> None:
        del self._running[choice]
        self._changed.set()
        if not task.cancelled() and (failure := task.exception()):
            self._failure = self._failure or failure
            self.close()
            self._wake()

    def _wake(self) -> None:
        self._paced = False
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
