"""Grammar masks: the tokens that a request may generate next, computed on other threads while the model runs.

The masks of a step are one parallel job. A step waits only a moment for them, and defers the sampling of a
request whose mask is late. A late job does not say which grammar was slow, so its members then get a job each
for a few tokens, and no step waits for one that proves slow.

A grammar that exceeds llguidance's limits is compiled again with larger ones, and keeps a job of its own.
"""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import llguidance
import msgspec
import numpy as np
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from baton_runtime.model_runner.devices import cpu_limit
from baton_runtime.protocol.grammar_limits import AMPLE_LIMITS
from baton_runtime.protocol.worker_info import TokenizerFiles
from baton_runtime.scheduler.limits import EngineLimits

log = logging.getLogger(__name__)

# Most masks take under 0.1 ms. llguidance gives up on one after some tens of milliseconds.
PATIENCE_SECONDS = 0.002
PATIENCE_PER_MASK = 0.0002
IDLE_SECONDS = 0.005  # how long a step with nothing else to do waits, and so may delay a new request
TOKENS_ALONE = 8
MAX_MASK_THREADS = 8
BACKGROUND_NICENESS = 10

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_AMPLE = llguidance.LLParserLimits(verbose_errors=False, **AMPLE_LIMITS)  # type: ignore[arg-type]
_OVER_LIMITS = ("lexer error", "Parser Error")
_UNSUITED = "this model's tokenizer does not suit grammars"


class Grammar:
    """One request's state in its grammar. Until `job` is done, only that job touches the other fields."""

    job: Future[None]
    matcher: llguidance.LLMatcher
    mask: NDArray[np.int32]  # a bit for each token

    def __init__(self, source: str, output: list[int], compile_again: Callable[["Grammar"], None]) -> None:
        self.source, self.output, self._compile_again = source, output, compile_again
        self.widened_at: int | None = None  # the length of the output when it last met a limit
        self.error = ""
        self.deadline = 0.0  # no step waits for `job` beyond this
        self.tokens_alone = 0  # for how many more tokens it has a job of its own
        self.slow = False

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline and not self.job.done()

    def is_ready(self) -> bool:
        if not self.job.done() and wait([self.job], max(0, self.deadline - time.monotonic())).not_done:
            return False
        if (failure := self.job.exception()) and not self.error:
            log.error("a grammar failed", exc_info=failure)
            self.error = repr(failure)
        if self.error.startswith(_OVER_LIMITS) and self.widened_at != len(self.output):
            self.widened_at, self.error = len(self.output), ""
            self._compile_again(self)
            return False
        return True

    @property
    def reason(self) -> str:
        """The error, in words for a client."""
        if self.error.startswith(_OVER_LIMITS):
            return "it is too complex at this place; simplify its patterns and lengths"
        if self.error.startswith("NoExtension"):
            return "no token of this model continues it"
        return self.error if self.error == _UNSUITED else "this worker cannot apply it"


def any_ready(grammars: Sequence[Grammar]) -> bool:
    return bool(wait({grammar.job for grammar in grammars}, IDLE_SECONDS, FIRST_COMPLETED).done)


class Grammars:
    """Compiles grammars for one tokenizer, and computes their masks."""

    def __init__(self, files: TokenizerFiles, limits: EngineLimits) -> None:
        self._vocab_size = limits.vocab_size
        self._executor = llguidance.LLExecutor(min(MAX_MASK_THREADS, cpu_limit()))
        # Threads start on demand. With one for each request, no job queues behind a slow one.
        self._urgent = ThreadPoolExecutor(limits.max_running, "masks")
        self._background = ThreadPoolExecutor(limits.max_running, "grammars", os.nice, (BACKGROUND_NICENESS,))
        self._tokenizer: llguidance.LLTokenizer | None = None
        try:  # now, because it holds the interpreter for up to a second
            eos = list(files.eos_token_ids)
            known = _within(files.tokenizer, limits.vocab_size)
            self._tokenizer = llguidance.LLTokenizer(known, limits.vocab_size, eos)
        except ValueError as error:
            log.warning("%s: %s", _UNSUITED, error)

    def start(self, source: str, output: Sequence[int]) -> Grammar:
        grammar = Grammar(source, list(output), self._begin)
        self._begin(grammar)
        return grammar

    def _begin(self, grammar: Grammar) -> None:
        """Compile it, and replay what the request has generated so far."""
        grammar.job = self._background.submit(self._compile, grammar)
        grammar.deadline = time.monotonic() + PATIENCE_SECONDS

    def advance(self, moves: Sequence[tuple[Grammar, int]]) -> None:
        """Give each grammar the token that was sampled under its mask."""
        deadline = time.monotonic() + _patience(len(moves))
        together = []
        for grammar, token in moves:
            grammar.deadline = 0 if grammar.slow else deadline
            grammar.output.append(token)
            if grammar.tokens_alone or grammar.widened_at is not None:
                threads = self._background if grammar.slow else self._urgent
                grammar.job = threads.submit(self._step_alone, grammar, token)
            else:
                together.append((grammar, token))
        if together:
            job = self._urgent.submit(self._step_together, together, deadline)
            for grammar, _ in together:
                grammar.job = job

    def _compile(self, grammar: Grammar) -> None:
        if self._tokenizer is None:
            grammar.error = _UNSUITED
            return
        limits = _LIMITS if grammar.widened_at is None else _AMPLE
        grammar.matcher = llguidance.LLMatcher(self._tokenizer, grammar.source, log_level=0, limits=limits)
        for token in grammar.output:
            grammar.matcher.consume_token(token)
            time.sleep(0)  # a long replay must not keep the interpreter from the steps
        self._fill_alone(grammar)

    def _step_alone(self, grammar: Grammar, token: int) -> None:
        began = time.thread_time()
        grammar.matcher.consume_token(token)
        self._fill_alone(grammar)
        grammar.slow = time.thread_time() - began > _patience(1)
        grammar.tokens_alone = TOKENS_ALONE if grammar.slow else max(grammar.tokens_alone - 1, 0)

    def _fill_alone(self, grammar: Grammar) -> None:
        masks = allocate_token_bitmask(1, self._vocab_size)
        fill_next_token_bitmask(grammar.matcher, masks)
        grammar.mask, grammar.error = masks[0], grammar.matcher.get_error()

    def _step_together(self, moves: list[tuple[Grammar, int]], deadline: float) -> None:
        masks = allocate_token_bitmask(len(moves), self._vocab_size)
        self._executor.consume_token_par([(grammar.matcher, token) for grammar, token in moves])
        targets = [(grammar.matcher, index) for index, (grammar, _) in enumerate(moves)]
        fill_next_token_bitmask_par(self._executor, targets, masks)
        alone = TOKENS_ALONE if time.monotonic() > deadline else 0
        for (grammar, _), mask in zip(moves, masks, strict=True):
            grammar.mask, grammar.error, grammar.tokens_alone = mask, grammar.matcher.get_error(), alone


def _within(tokenizer: str, vocab_size: int) -> str:
    """Without the added tokens that the model has no logit for, which llguidance would refuse."""
    parts = msgspec.json.decode(tokenizer, type=dict[str, msgspec.Raw])
    added = [token for token in msgspec.json.decode(parts["added_tokens"]) if token["id"] < vocab_size]
    return msgspec.json.encode({**parts, "added_tokens": added}).decode()


def _patience(masks: int) -> float:
    return PATIENCE_SECONDS + masks * PATIENCE_PER_MASK
