"""How the prompts of one DP rank share a step: short ones pass long ones, and interactive ones batch ones."""

from math import inf

from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.dp_rank import DPRank
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.pacing import MIN_CHUNK_TOKENS, Pacing
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.waiting_queue import PASSING_RATIO

# A batch that is cut short to more than the first number of tokens ends at a multiple of the second. A GPU
# would pad it to the next one.
TILES = (2560, 512), (1280, 256), (512, 128)


class PromptPlanner:
    """For each step: `start`, then `add_admitted` for each new request, and then `finish`.

    In between, `builder.prompts` are those that are held back: batch prompts, and those that this step cannot
    finish. A long one is left out of the step in which another passes it, and gets half of the next at least.
    """

    def __init__(self, rank: DPRank, limits: EngineLimits, pacing: Pacing) -> None:
        self._rank, self._limits, self._pacing = rank, limits, pacing
        self._passed: Request | None = None  # the oldest interactive prompt, if the last step left it out
        self._inside_image: Request | None = None  # the interactive prompt whose last chunk ended in one

    def start(self, builder: BatchBuilder) -> None:
        prompts = [request for request in builder.prompts if request.status is RequestStatus.RUNNING]
        builder.backlog = sum(map(_remaining, prompts))
        held = {r: None for r in prompts if r.share.is_batch or self._most_of(builder, r) < _remaining(r)}
        builder.prompts, builder.reserves_half = list(held), self._passed in held
        for request in prompts:
            if request not in held:
                self._add(builder, request)

    def has_room(self, builder: BatchBuilder, request: Request, cached: int) -> bool:
        """Whether a waiting request would get tokens in this step, if so many of them are cached."""
        size, tokens = self._limits.page_size, request.tokens
        halfway = (cached + len(tokens)) // 2
        if request.share.is_batch and not request.yields:  # its turn must not hold up the queue
            return True
        for other in builder.prompts:
            if other.share.is_batch != request.share.is_batch:
                if request.yields:
                    return False
            elif (len(tokens) - cached) * PASSING_RATIO > _remaining(other):
                return False
            elif halfway >= cached + size and _share_prefix(request, other, halfway):
                return False  # the other is about to put most of it in the cache
        return self._most_from(builder, request, cached, cached) > 0

    def add_admitted(self, builder: BatchBuilder, request: Request, has_room: bool) -> None:
        if request.status is RequestStatus.RUNNING:
            builder.backlog += _remaining(request)
            if has_room:
                self._add(builder, request)

    def finish(self, builder: BatchBuilder) -> None:
        """The prompts that were held back get the rest."""
        held, is_owed = builder.prompts, builder.reserves_half
        oldest = next((request for request in held if not request.yields), None)
        builder.prompts, builder.reserves_half = [], False
        passers = builder.requests[builder.batch.decodes :]
        if oldest and not is_owed and any(not _remaining(request) for request in passers):
            builder.budget = 0  # or their first tokens would wait for a whole chunk
        for request in sorted(
            held, key=lambda r: (not (is_owed and r is oldest), r.share.is_batch, r.yields, _remaining(r))
        ):
            self._add(builder, request)
        self._passed = None if oldest in builder.requests[builder.batch.decodes :] else oldest

    def _add(self, builder: BatchBuilder, request: Request) -> None:
        if request.status is RequestStatus.RUNNING:
            start, budget = request.num_scheduled_tokens, builder.budget
            self._rank.add_chunk(builder, request, min(_remaining(request), self._most_of(builder, request)))
            builder.prompt_seconds += self._pacing.cost.chunk_seconds(start, budget - builder.budget)
            if builder.budget < budget and not request.yields:
                builder.has_interactive_prompt = True
                if request.images and _is_inside_image(request):
                    self._inside_image = request

    def _most_of(self, builder: BatchBuilder, request: Request) -> int:
        return self._most_from(builder, request, request.num_cached_tokens, request.num_scheduled_tokens)

    def _most_from(self, builder: BatchBuilder, request: Request, cached: int, start: int) -> int:
        """The tokens of a prompt, from `start` on, that the step has budget and time for."""
        if (request.yields and builder.has_interactive_prompt) or self._waits_for_encoder(request, start):
            return 0
        chunk_tokens = self._limits.chunk_tokens
        budget = max(0, builder.budget - (chunk_tokens + 1) // 2) if builder.reserves_half else builder.budget
        if not budget or (allowed := self._pacing.seconds_for(request, cached)) == inf:
            return budget
        seconds = allowed / (1 + builder.reserves_half) - builder.prompt_seconds
        cost, used = self._pacing.cost, chunk_tokens - builder.budget
        count = (
            min(cost.chunk_within(start, seconds), cost.trusted_tokens(allowed) - used) if seconds > 0 else 0
        )
        if count >= min(budget, len(request.tokens) - start):
            return budget
        total = len(builder.batch.tokens) + count
        count -= next((total % tile for least, tile in TILES if total > least), 0)
        if count >= MIN_CHUNK_TOKENS:
            return count
        return min(budget, MIN_CHUNK_TOKENS) if not used or request is self._passed else 0

    def _waits_for_encoder(self, request: Request, start: int) -> bool:
        """The encoder may have room for only one image, so a prompt that stopped inside one goes on first."""
        other = self._inside_image
        if other and (
            other.status is not RequestStatus.RUNNING or other.yields or not _is_inside_image(other)
        ):
            other = self._inside_image = None
        return other is not None and other is not request and _has_image_from(request, start)


def _is_inside_image(request: Request) -> bool:
    return any(image.start < request.num_scheduled_tokens < image.end for image in request.images)


def _has_image_from(request: Request, start: int) -> bool:
    return bool(request.images) and request.images[-1].end > start


def _share_prefix(request: Request, other: Request, length: int) -> bool:
    may_share = (request.cache_salt, request.variant) == (other.cache_salt, other.variant)
    may_share = may_share and request.adapter_id == other.adapter_id
    return may_share and request.tokens[:length] == other.tokens[:length]


def _remaining(request: Request) -> int:
    return len(request.tokens) - request.num_scheduled_tokens
