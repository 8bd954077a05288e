"""Changing logits before they are sampled, for the requests that ask for more than the sampling kernel does.

This needs each such request's latest token on the host. The engine fetches it only after it has launched the
next forward pass, so the device works meanwhile.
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
    params: SamplingParams
    length: int  # of prompt and output, once the steps in flight are over
    penalties: Penalties
    grammar: Grammar | None


@dataclass(slots=True)
class SamplingBatch:
    """The shaped requests of one step, by their index in it."""

    sampling: dict[int, ProcessorState] = field(default_factory=dict)
    passing: dict[int, str] = field(default_factory=dict)  # they get no token; with an error, never again

    @property
    def errors(self) -> dict[int, str]:
        return {index: error for index, error in self.passing.items() if error}


def costliest_turn(sequences: int, vocab_size: int) -> SamplingBatch:
    """One that uses all there is, for a rehearsal."""
    params = SamplingParams(1, min_p=0.5, logit_bias=((0, 1),), top_logprobs=MAX_TOP_LOGPROBS)
    grammar = Grammar()
    grammar.mask = allocate_token_bitmask(1, vocab_size)[0]
    return SamplingBatch(
        dict.fromkeys(range(sequences), ProcessorState(params, 1, Penalties(params, [], []), grammar))
    )


class LogitsProcessors:
    def __init__(self, device: torch.device) -> None:
        self.grammars: Grammars | None = None  # set by whoever has the tokenizer
        self._device = device
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        self._rows: dict[int, ProcessorState] = {}
        self._unseen: tuple[SamplingBatch, Callable[[], list[int]]] | None = None

    def due(self, step: ScheduledBatch) -> dict[int, ProcessorState]:
        """Take in a step's news. Returns the shaped requests whose next token it is to sample."""
        for row in step.ended_processors:
            self._rows.pop(row, None)
        for row, params, prompt, output in step.new_processors:
            grammar = None
            if params.grammar is not None:
                assert self.grammars
                grammar = self.grammars.start(params.grammar, output)
            penalties = Penalties(params, prompt, output)
            self._rows[row] = ProcessorState(params, len(prompt) + len(output), penalties, grammar)
        if not self._rows:
            return {}
        found = enumerate(zip(map(self._rows.get, step.rows), step.ends, strict=True))
        if step.verification:  # whose ends are only bounds
            return {index: shaped for index, (shaped, end) in found if shaped and end >= shaped.length}
        return {index: shaped for index, (shaped, end) in found if shaped and end == shaped.length}

    def holds_up(self, step: ScheduledBatch) -> bool:
        """Whether all of a step's sequences would sit it out, even after a moment's wait."""
        late = []
        for row, end, count in zip(step.rows, step.ends, step.counts, strict=True):
            shaped = self._rows.get(row)
            if not (shaped and shaped.grammar) or count > 1 or end < shaped.length:
                return False
            if (
                step.verification or end == shaped.length
            ):  # or else it was planned on top of a step that it sat out
                if not shaped.grammar.is_late():
                    return False
                late.append(shaped.grammar)
        return not any_ready(late)

    def expect(self, turn: SamplingBatch, sampled: Callable[[], list[int]]) -> None:
        """`sampled` waits for the tokens of the turn's step."""
        self._unseen = turn, sampled

    def catch_up(self) -> None:
        """Wait for the last turn's tokens."""
        if self._unseen:
            (turn, sampled), self._unseen = self._unseen, None
            self.advance(turn, sampled())

    def advance(self, turn: SamplingBatch, tokens: list[int]) -> None:
        """Count a turn's tokens, and start on the masks that follow them."""
        sampled = [
            (s, tokens[index]) for index, s in turn.sampling.items() if tokens[index] != NON_FINITE_TOKEN
        ]
        moves = [(shaped.grammar, token) for shaped, token in sampled if shaped.grammar]
        if self.grammars and moves:
            self.grammars.advance(moves)
        for shaped, token in sampled:
            shaped.penalties.add(token)

    def take_turn(self, due: dict[int, ProcessorState]) -> SamplingBatch:
        self.catch_up()
        turn = SamplingBatch()
        for index, shaped in due.items():
            if (grammar := shaped.grammar) and not grammar.is_ready():
                turn.passing[index] = ""
            elif grammar and grammar.error:
                turn.passing[index] = f"the output cannot follow its schema or regex: {grammar.reason}"
            else:
                turn.sampling[index] = shaped
                shaped.length += 1
        return turn

    def apply(self, logits: Tensor, turn: SamplingBatch) -> Tensor:
        """logits: [sequences, vocabulary], which stay as they are."""
        members = turn.sampling.items()
        penalties = {index: shaped.penalties for index, shaped in members if shaped.penalties.tokens}
        masks = {index: shaped.grammar.mask for index, shaped in members if shaped.grammar}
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

    def _penalize(self, logits: Tensor, penalties: dict[int, Penalties]) -> None:
        each = penalties.values()
        starts = np.repeat(np.array(list(penalties)) * logits.shape[1], [len(p.tokens) for p in each])
        places = upload(np.concatenate([p.tokens for p in each]) + starts, self._device)
        both = np.concatenate([*(p.factors for p in each), *(p.shifts for p in each)])
        factors, shifts = upload(both, self._device).chunk(2)
        flat = logits.view(-1)
        old = flat[places]
        flat[places] = torch.where(old > 0, old / factors, old * factors) + shifts
