"""Logits processors: penalties, biases, grammar masks and min-p, for the requests that ask for them.

They need each such request's latest token on the host. It is fetched only after the next forward pass has
been launched, so the device works meanwhile.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from llguidance.numpy import allocate_token_bitmask
from torch import Tensor

from baton_runtime.model_runner.devices import upload
from baton_runtime.protocol.messages import MAX_TOP_LOGPROBS, SamplingParams
from baton_runtime.protocol.non_finite import NON_FINITE_TOKEN
from baton_runtime.sampling.grammar import Grammar, Grammars, any_ready
from baton_runtime.sampling.penalties import Penalties
from baton_runtime.scheduler.output import ScheduledBatch


@dataclass(slots=True)
class ProcessorState:
    """One request's logits processors."""

    params: SamplingParams
    length: int  # of prompt and output, once the steps in flight are over
    penalties: Penalties
    grammar: Grammar | None


ProcessorStates = dict[int, ProcessorState]  # by the sequence's index in its step


@dataclass(slots=True)
class SamplingBatch:
    """The sequences of one step that have logits processors, by their index in it."""

    ready: ProcessorStates = field(default_factory=dict)
    # These get no token, because the grammar mask is late. With an error message, they never will.
    deferred: dict[int, str] = field(default_factory=dict)


def costliest_batch(sequences: int, vocab_size: int) -> SamplingBatch:
    """One that uses every processor, for the warm-up."""
    params = SamplingParams(1, min_p=0.5, logit_bias=((0, 1),), top_logprobs=MAX_TOP_LOGPROBS)
    grammar = Grammar("", [], lambda _: None)
    grammar.mask = allocate_token_bitmask(1, vocab_size)[0]
    state = ProcessorState(params, 1, Penalties(params, [], []), grammar)
    return SamplingBatch(dict.fromkeys(range(sequences), state))


class LogitsProcessors:
    """The processors of all rows. Without `grammars`, no request may have a grammar."""

    def __init__(self, device: torch.device, grammars: Grammars | None) -> None:
        self._device, self._grammars = device, grammars
        self._tokens_arrive_late = device.type == "cuda"
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        self._rows: dict[int, ProcessorState] = {}
        self._expected: tuple[SamplingBatch, Callable[[], list[int]]] | None = None

    def update(self, step: ScheduledBatch) -> ProcessorStates:
        """Add and remove a step's rows. Returns the sequences whose next token the step is to sample."""
        for row in step.ended_processors:
            self._rows.pop(row, None)
        for row, params, prompt, output in step.new_processors:
            grammar = None
            if params.grammar is not None:
                assert self._grammars, "this runner was built without a tokenizer"
                grammar = self._grammars.start(params.grammar, output)
            penalties = Penalties(params, prompt, output)
            self._rows[row] = ProcessorState(params, len(prompt) + len(output), penalties, grammar)
        if not self._rows:
            return {}
        found = enumerate(zip(map(self._rows.get, step.rows), step.ends, strict=True))
        if step.verification:  # whose ends are only bounds
            return {index: state for index, (state, end) in found if state and end >= state.length}
        return {index: state for index, (state, end) in found if state and end == state.length}

    @staticmethod
    def all_masks_late(processor_states: ProcessorStates) -> bool:
        """Whether none of these sequences could be sampled, even after a moment's wait."""
        late = [
            state.grammar for state in processor_states.values() if state.grammar and state.grammar.is_late()
        ]
        return len(late) == len(processor_states) and not any_ready(late)

    def next_batch(self, processor_states: ProcessorStates) -> SamplingBatch:
        """Split the sequences into those that are sampled now, and those whose mask is not ready."""
        self._collect_expected()
        batch = SamplingBatch()
        for index, state in processor_states.items():
            if (grammar := state.grammar) and not grammar.is_ready():
                batch.deferred[index] = ""
            elif grammar and grammar.error:
                batch.deferred[index] = f"the output cannot follow its schema or regex: {grammar.reason}"
            else:
                batch.ready[index] = state
                state.length += 1
        return batch

    def expect(self, batch: SamplingBatch, sampled: Callable[[], list[int]]) -> None:
        """`advance` by the tokens that `sampled` waits for, at the latest when the next batch needs them."""
        self._expected = batch, sampled
        if not self._tokens_arrive_late:
            self._collect_expected()

    def advance(self, batch: SamplingBatch, tokens: list[int]) -> None:
        """Count a batch's tokens, and start on the masks that follow them."""
        sampled = [(state, tokens[i]) for i, state in batch.ready.items() if tokens[i] != NON_FINITE_TOKEN]
        moves = [(state.grammar, token) for state, token in sampled if state.grammar]
        if self._grammars and moves:
            self._grammars.advance(moves)
        for state, token in sampled:
            state.penalties.add(token)

    def apply(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """logits: [sequences, vocabulary], which stay as they are."""
        members = batch.ready.items()
        penalties = {index: state.penalties for index, state in members if state.penalties.tokens}
        masks = {index: state.grammar.mask for index, state in members if state.grammar}
        gaps = {i: s.params.temperature * math.log(s.params.min_p) for i, s in members if s.params.min_p}
        if not (penalties or masks or gaps):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if penalties:
            self._penalize(logits, penalties)
        if masks:
            bits = upload(np.stack(list(masks.values())).view(np.uint8), self._device)
            rows = upload(np.array(list(masks)), self._device)
            banned = (~bits[:, :, None] & self._bits).bool().flatten(1)[:, : logits.shape[1]]
            logits[rows] = logits[rows].masked_fill_(banned, -math.inf)
        if gaps:
            below_peak = np.full((len(logits), 1), -np.inf, np.float32)
            below_peak[list(gaps), 0] = list(gaps.values())
            floors = logits.amax(1, keepdim=True) + upload(below_peak, self._device)
            logits.masked_fill_(logits < floors, -math.inf)
        return logits

    def _collect_expected(self) -> None:
        if self._expected:
            (batch, sampled), self._expected = self._expected, None
            self.advance(batch, sampled())

    def _penalize(self, logits: Tensor, penalties: dict[int, Penalties]) -> None:
        each = penalties.values()
        starts = np.repeat(np.array(list(penalties)) * logits.shape[1], [len(p.tokens) for p in each])
        indices = upload(np.concatenate([p.tokens for p in each]) + starts, self._device)
        both = np.concatenate([*(p.factors for p in each), *(p.shifts for p in each)])
        factors, shifts = upload(both, self._device).chunk(2)
        flat = logits.view(-1)
        old = flat[indices]
        flat[indices] = torch.where(old > 0, old / factors, old * factors) + shifts
