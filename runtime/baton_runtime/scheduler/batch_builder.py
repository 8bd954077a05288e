"""One DP rank's batch while the scheduler puts it together."""

from dataclasses import dataclass, field

from baton_runtime.kv_cache.states import NO_SNAPSHOT, RequestState
from baton_runtime.scheduler.output import LAST_SAMPLED, SAMPLE_ONLY, ScheduledBatch
from baton_runtime.scheduler.request import Request


@dataclass(slots=True)
class BatchBuilder:
    budget: int  # prompt tokens that it may still take
    backlog: int = 0  # prompt tokens that its DP rank has to compute, in this step and later
    starved: bool = False  # a request found too few pages to grow into
    batch: ScheduledBatch = field(default_factory=ScheduledBatch)
    requests: list[Request] = field(default_factory=list)  # in the batch's order
    prompts: list[Request] = field(default_factory=list)  # unfinished, and not yet in the batch; oldest first
    in_prompt: list[int] = field(
        default_factory=list
    )  # the indices of `requests` that compute some of theirs
    prompt_seconds: float = 0  # what the prompts in the batch are expected to take
    has_interactive_prompt: bool = False
    reserves_half: bool = False  # of the budget and of the time, for a long prompt that has been passed

    def add(self, request: Request, count: int) -> None:
        """Compute a request's next `count` positions, which have their pages."""
        batch, start, row = self.batch, request.num_scheduled_tokens, request.row
        if request.is_new:
            self._introduce(request)
        for group, table in enumerate(request.kv.tables):
            if table.sent < len(table.pages):
                batch.new_pages.append((row, group, table.sent, table.pages[table.sent :]))
                table.sent = len(table.pages)
        request.num_scheduled_tokens = end = start + count
        if (wanted := request.prompt_logprobs) and (targets := wanted.targets[start:end]):
            batch.prompt_logprobs.append((len(self.requests), wanted.top, targets))
        if end >= len(request.tokens):
            request.decodes_until = min(request.kv.num_allocated_tokens, request.max_kv_tokens - 1)
        if state := request.kv.state:
            self._add_state(request, state)
        if end <= request.num_prompt_tokens:
            self.in_prompt.append(len(self.requests))
        request.pins += 1
        self.requests.append(request)
        batch.rows.append(row)
        batch.ends.append(end)
        batch.counts.append(count)
        if start < request.num_computed_tokens:
            batch.tokens.append(SAMPLE_ONLY)
        else:
            batch.tokens += request.tokens[start:end] or (LAST_SAMPLED,)

    def _add_state(self, request: Request, state: RequestState) -> None:
        if state.sent is None and state.source is not None:
            self.batch.state_sources.append((len(self.requests), state.source))
        if (snapshot := state.pending[-1] if state.pending else state.sent or NO_SNAPSHOT) != state.sent:
            self.batch.new_states.append((request.row, state.slot, *snapshot))
            state.sent = snapshot
        request.decodes_until = min(request.decodes_until, state.wanted[0] - 1)

    def _introduce(self, request: Request) -> None:
        batch, row, request.is_new = self.batch, request.row, False
        batch.new_rows.append((row, request.variant | request.adapter_slot))
        if params := request.params:
            batch.new_params.append((row, params))
            if request.needs_logits_processing:
                tokens, cut = request.tokens, request.num_prompt_tokens
                batch.new_processors.append((row, params, tokens[:cut], tokens[cut:]))
