"""Committing a step: one DP rank's sampled tokens go to their requests, which may then finish."""

from dataclasses import dataclass, field
from itertools import chain

from baton_runtime.protocol.non_finite import NON_FINITE, NON_FINITE_TOKEN
from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.dp_rank import DPRank
from baton_runtime.scheduler.output import NO_TOKEN, ExtraOutput, ModelRunnerOutput
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.speculation import SpeculationPlanner


@dataclass(slots=True)
class StepOutputs:
    """What a step did. Most requests get one token and nothing else, so the two dicts hold only the rest."""

    requests: list[Request] = field(default_factory=list)  # those that got tokens, finished or failed
    token_counts: dict[Request, int] = field(default_factory=dict)  # how many of its last tokens are new
    extras: dict[Request, ExtraOutput] = field(default_factory=dict)
    prefill_tokens: int = 0
    batch_prefill_tokens: int = 0  # those of batch requests
    generated_tokens: int = 0


def commit_batch(rank: DPRank, builder: BatchBuilder, output: ModelRunnerOutput, step: StepOutputs) -> None:
    """First tokens and last ones come first in `step`, so that the router also sends them first."""
    requests, ends, sampled, extras = builder.requests, builder.batch.ends, output.tokens, output.extras
    plain = sampled[: builder.batch.decodes]  # a prefill worker has none
    for index in chain(extras, builder.in_prompt):
        if index < len(plain):
            plain[index] = NO_TOKEN
    others: list[int] = []
    for request, end, token in zip(requests, ends, plain, strict=False):
        tokens = request.tokens
        if (  # all that `_commit_token` would do for a token in mid-stream, at a quarter of its cost
            end <= request.decodes_until
            and end == len(tokens)
            and token >= 0
            and token not in request.stop_token_ids
        ):
            tokens.append(token)
            request.num_computed_tokens = end
            request.pins -= 1
        else:
            others.append(requests.index(request, others[-1] if others else 0))
    decoded = requests[: len(plain)]
    for index in reversed(others):
        del decoded[index]
    for index in chain(others, range(len(plain), len(requests))):
        request, end = requests[index], ends[index]
        token = sampled[index] if index < len(sampled) else NO_TOKEN
        # `end` exceeds the tokens if the previous step gave this request none.
        live = request.status is not RequestStatus.ENDED and end <= len(request.tokens)
        if live and _commit_token(rank, request, end, token, extras.get(index), step):
            step.requests.append(request)
        rank.unpin(request)
    step.requests += decoded
    step.generated_tokens += len(decoded)


def commit_verification(
    speculation: SpeculationPlanner,
    rank: DPRank,
    builder: BatchBuilder,
    output: ModelRunnerOutput,
    step: StepOutputs,
) -> None:
    for index, (request, bound) in enumerate(zip(builder.requests, builder.batch.ends, strict=True)):
        if request.status is not RequestStatus.ENDED:
            run = output.tokens[index :: len(builder.requests)]
            count = _accept(rank, request, run, output.extras.get(index), step)
            speculation.verified(request, count, len(run) - 1, bound)
        rank.unpin(request)


def _accept(
    rank: DPRank, request: Request, run: list[int], extra: ExtraOutput | None, step: StepOutputs
) -> int:
    """Append the tokens that a verification gave a request, up to its end. Returns how many."""
    start, failed = request.num_computed_tokens, bool(extra and extra.failure)
    for token in run:
        if request.status is RequestStatus.ENDED or (token == NO_TOKEN and not failed):
            break
        _commit_token(rank, request, request.num_computed_tokens + 1, token, extra, step)
    step.token_counts[request] = count = request.num_computed_tokens - start
    if count or request.status is RequestStatus.ENDED:
        step.requests.append(request)
    return count


def _commit_token(
    rank: DPRank, request: Request, end: int, token: int, extra: ExtraOutput | None, step: StepOutputs
) -> bool:
    """A request's positions before `end` are computed. True if it got a token, finished or failed."""
    tokens, params, start = request.tokens, request.params, request.num_computed_tokens
    if token == NON_FINITE_TOKEN:
        extra = ExtraOutput(failure=NON_FINITE)
    if extra:
        step.extras[request] = extra
        if extra.failure:
            rank.leave(request, RequestStatus.ENDED)
            return True
        if request.prompt_logprobs:
            request.prompt_logprobs.record(start, extra.prompt_logprobs)
    request.num_computed_tokens = end
    if end - start > 1 or end <= request.num_prompt_tokens:
        if not request.is_probe:
            step.prefill_tokens += (computed := max(0, min(end, request.num_prompt_tokens) - start))
            step.batch_prefill_tokens += computed * request.share.is_batch
        rank.cache_computed(request)
        rank.free_unneeded(request)
    if not params or end < len(tokens):
        return False
    if token == NO_TOKEN:  # its next entry is SAMPLE_ONLY, and any that is in flight gives nothing
        request.num_scheduled_tokens, request.decodes_until = end - 1, 0
        return False
    if params.max_tokens:
        tokens.append(token)
        step.generated_tokens += 1
    if params.max_tokens and token in params.stop_token_ids:
        request.finish = "stop"
    elif end == request.max_kv_tokens:
        request.finish = "length"
    if request.finish:
        rank.leave(request, RequestStatus.ENDED)
    return True
