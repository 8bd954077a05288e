"""Preprocessing: a body is parsed, its images are fetched, and it is tokenized into a `RequestPlan`."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from baton_runtime.api.bodies import ImageInput, RequestBody, parse
from baton_runtime.api.endpoint import ApiEndpoint, RequestPlan, ServedModel
from baton_runtime.protocol.images import ImageRules
from baton_runtime.router.http.image_fetch import ImageFetcher
from baton_runtime.router.resources import memory_costs
from baton_runtime.router.resources.memory_budget import MemoryShare
from baton_runtime.router.resources.thread_pool import JobKind, JobThreadPool

T = TypeVar("T")

# Below these sizes of a body, the work takes less time than handing it to a thread.
INLINE_PARSE_BYTES = 128 << 10
INLINE_PLAN_BYTES = 2048


async def run_by_size(threads: JobThreadPool, share: MemoryShare, size: int, work: Callable[[], T]) -> T:
    """For work that takes about as long as parsing that many bytes, and that must not be refused."""
    if size < INLINE_PARSE_BYTES:
        return work()
    return await threads.run("text", memory_costs.of_parsing(size), work, share.user, accepted=True)


class Preprocessor:
    """For one request. It counts what it builds in `share`, and runs costly work on `threads`."""

    def __init__(
        self,
        endpoint: ApiEndpoint,
        body: bytes,
        share: MemoryShare,
        threads: JobThreadPool,
        fetcher: ImageFetcher | None,
    ) -> None:
        self.body_bytes = len(body)
        self._endpoint, self._body = endpoint, body
        self.share, self._threads, self._fetcher = share, threads, fetcher
        self._request: RequestBody | None = None

    async def parse(self) -> RequestBody:
        """The caller must drop it before `plan`, since it is many times the size of the body."""
        if self._request is not None:
            return self._request

        def parsed() -> tuple[RequestBody, int]:
            return parse(self._body, self._endpoint.body), memory_costs.of_parsed(self._body)

        if self.body_bytes < INLINE_PARSE_BYTES:
            request, size = parsed()
        else:
            request, size = await self._run("text", memory_costs.of_parsing(self.body_bytes), parsed)
        self.share.hold("request", size)
        self._request = request
        return request

    async def plan(self, served: ServedModel) -> RequestPlan:
        """The plan replaces the request in the share, until `close`."""
        plan = await self._plan(await self.parse(), served)
        self._request = None
        self.share.release("request", "files")
        self.share.hold("plan", memory_costs.of_plan(plan))
        return plan

    def close(self) -> None:
        self.share.release("plan")

    async def _run(self, kind: JobKind, cost: int, work: Callable[[], T]) -> T:
        return await self._threads.run(kind, cost, work, self.share.user)

    async def _plan(self, request: RequestBody, served: ServedModel) -> RequestPlan:
        kind: JobKind = "grammar" if request.grammar_field else "text"
        cost, plan, model = memory_costs.of_planning(self.body_bytes), self._endpoint.plan, served.model
        if model.image_rules and (images := request.image_inputs()):
            fetched, cost = await self._read_images(images, model.image_rules)
            kind, served = "images", served._replace(fetched=fetched)

        def planned() -> RequestPlan:
            return memory_costs.compacted(plan(request, served), model.vocab_size)

        if request.has_text:
            is_quick = self.body_bytes < INLINE_PLAN_BYTES and not model.template.is_slow
        else:
            is_quick = self.body_bytes < INLINE_PARSE_BYTES
        if kind == "text" and is_quick and not request.is_costly:
            return planned()
        return await self._run(kind, cost, planned)

    async def _read_images(self, images: list[ImageInput], rules: ImageRules) -> tuple[dict[str, bytes], int]:
        """Their files by URL, and the memory that planning the request will take."""
        hold = partial(self.share.hold, "files")
        fetched = await self._fetcher.fetch(images, hold) if self._fetcher else {}
        inline = min(self.body_bytes, sum(len(image.url) for image in images))
        hold(size := inline + sum(map(len, fetched.values())))
        reading = partial(memory_costs.of_image_inputs, images, fetched, rules)
        files, decoding = await self._run("text", memory_costs.of_parsing(size), reading)
        return files, memory_costs.of_planning(self.body_bytes - inline) + decoding
