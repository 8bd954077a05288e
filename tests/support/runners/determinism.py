"""Requests that are answered alone, and again under mixes of all that must not change their bits."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from msgspec import structs

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.request import RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.runners.in_process import adapter_ids
from tests.support.runners.speculation import with_depths

STEPS, TOP, CONTEXT = 20, 5, 2560
SAMPLING = (
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
    {"temperature": 0.9, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.2, "presence_penalty": 0.5},
)


class Mix(NamedTuple):
    """The conditions of one run. By default the probes run together, and nothing else happens."""

    graphs: bool = False
    running: int = 320  # the most requests at once
    crowd: int = 0  # other requests, half of which begin as a probe does
    chunk: int = CONTEXT
    cached: bool = False  # a part of each prompt has been computed before
    preempted: bool = False  # at random, with so few pages that their KV is often evicted
    resumed: bool = False  # each probe comes with a part of its output
    drafts: bool = False
    logprobs: bool = True  # without them, a graph samples too
    echo: bool = False  # the probes' answers are scored as prompts

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k]]
        return ", ".join(changed) or "together"


def mixes(count, seed=0):
    """Each condition by itself, so that a failure names its cause, and then `count` random ones."""
    yield from (Mix(), Mix(graphs=True, running=1), Mix(graphs=True, logprobs=False), Mix(crowd=300))
    yield from (Mix(chunk=97), Mix(cached=True), Mix(preempted=True), Mix(resumed=True))
    yield from (Mix(drafts=True), Mix(graphs=True, drafts=True, logprobs=False), Mix(echo=True))
    rng = random.Random(seed)
    for _ in range(count):
        sizes = rng.choice([3, 24, 320]), rng.choice([0, 9, 50, 300]), rng.choice([61, 256, 1000, CONTEXT])
        cached, preempted, resumed, drafts, quiet, echo = (rng.random() < 0.35 for _ in range(6))
        yield Mix(rng.random() < 0.6, *sizes, cached, preempted, resumed, drafts, not quiet, echo)


def first_difference(ours, expected):
    """Both have a token, and perhaps a logprob and its alternatives, for each position of an output."""
    for position, (got, wanted) in enumerate(zip_longest(ours, expected)):
        if got != wanted:
            return f"at output position {position}: {got}, not {wanted}"
    return None


def scored(tokens, logprobs):
    return [(token, one.logprob, [*one.top]) for token, one in zip(tokens, logprobs, strict=True)]


class Probes:
    """`serve(requests, scheduler, graphs)` is as `in_process.serve`. The probes first run alone and eagerly.

    Their prompts end just before a page, a tile or a segment of attention does. Three share a long prefix.
    """

    def __init__(self, serve, limits, adapters=()):
        self._serve, self._limits, self._adapters = serve, limits, adapters
        self._rng, self._ids, self.seen = random.Random(0), adapter_ids(adapters), Counter()
        shared = self._tokens(1100)
        prompts = [self._tokens(length) for length in (1, 15, 120, 250, 505, 2040, 2200)]
        self.prompts = prompts + [shared + self._tokens(length) for length in (1, 9, 150)]
        self.params = [
            SamplingParams(STEPS, seed=n, top_logprobs=TOP, **SAMPLING[n % len(SAMPLING)])
            for n in range(len(self.prompts))
        ]
        for n in (2, 5, 6) if adapters else ():
            self.params[n] = structs.replace(self.params[n], adapter_id=self._ids[1 + n % len(adapters)])
        alone = [
            serve([(prompt, [], params)], self._scheduler(Mix()), False)[0]
            for prompt, params in zip(self.prompts, self.params, strict=True)
        ]
        assert [len(answer.tokens) for answer in alone] == [STEPS] * len(alone), alone
        self.outputs = [answer.tokens for answer in alone]
        self.expected = [scored(answer.tokens, answer.logprobs) for answer in alone]

    def assert_unchanged(self, all_mixes):
        faults = {mix: found for mix in all_mixes if (found := self._differences(mix))}
        print(dict(self.seen))
        assert not faults, "\n".join(
            f"{mix}: {len(found)} probes differ\n    " + "\n    ".join(found[:3])
            for mix, found in faults.items()
        )

    def describe(self, number):
        params = self.params[number]
        adapter = " with an adapter" if params.adapter_id else ""
        return (
            f"probe {number} ({len(self.prompts[number])} tokens, temperature {params.temperature}{adapter})"
        )

    def _differences(self, mix):
        rng, scheduler = self._rng, self._scheduler(mix)
        if mix.cached:
            parts = [prompt[: rng.randint(1, len(prompt))] for prompt in self.prompts]
            params = [SamplingParams(1, adapter_id=each.adapter_id) for each in self.params]
            self._serve(
                [(part, [], each) for part, each in zip(parts, params, strict=True)], scheduler, False
            )
        known = [rng.randrange(STEPS) if mix.resumed and not mix.echo else 0 for _ in self.prompts]
        requests = [self._probe(number, count, mix) for number, count in enumerate(known)]
        requests += [self._other(mix) for _ in range(mix.crowd)]
        order, before = rng.sample(range(len(requests)), len(requests)), scheduler.prefill_tokens
        answers = self._serve([requests[number] for number in order], scheduler, mix.graphs)
        self.seen["preemptions"] += scheduler.preemptions
        if mix.cached and not (mix.echo or mix.crowd or mix.resumed or mix.preempted):
            self.seen["cached"] += sum(map(len, self.prompts)) - (scheduler.prefill_tokens - before)
        if scheduler.speculation:
            self.seen["drafts"] += scheduler.speculation.draft_tokens
            self.seen["accepted"] += scheduler.speculation.accepted_draft_tokens
        found = []
        for number, count in enumerate(known):
            answer, expected = answers[order.index(number)], self.expected[number][count:]
            assert not answer.failure, (str(mix), answer.failure)
            if mix.echo:
                ours = scored(self.outputs[number], answer.prompt_logprobs[-STEPS:])
            elif mix.logprobs:
                ours = scored(answer.tokens, answer.logprobs)
            else:
                ours, expected = answer.tokens, self.outputs[number][count:]
            if difference := first_difference(ours, expected):
                found.append(f"{self.describe(number)}, resumed after {count}, {difference}")
        return found

    def _probe(self, number, known, mix):
        prompt, output, params = self.prompts[number], self.outputs[number], self.params[number]
        if mix.echo:
            return prompt + output, [], SamplingParams(0, prompt_logprobs=TOP, adapter_id=params.adapter_id)
        return prompt, output[:known], structs.replace(params, top_logprobs=TOP if mix.logprobs else None)

    def _other(self, mix):
        rng = self._rng
        start = rng.choice(self.prompts)[: rng.randrange(1200)] if rng.random() < 0.5 else []
        params = SamplingParams(
            rng.randint(1, 2 * STEPS),
            seed=rng.randrange(1000),
            top_logprobs=rng.choice([None, 0, 20]) if mix.logprobs else None,
            adapter_id=rng.choice(self._ids),
            **rng.choice(SAMPLING),
        )
        return start + self._tokens(rng.randint(1, 24)), [], params

    def _scheduler(self, mix):
        limits = replace(self._limits, chunk_tokens=mix.chunk, max_running=mix.running)
        if mix.preempted:
            limits = replace(limits, pages=len(limits.cache_kinds) * (CONTEXT // limits.page_size + 2))
        scheduler = with_depths(limits) if mix.drafts and limits.drafts else Scheduler(limits)
        adapter_ids(self._adapters, scheduler)
        if mix.preempted:
            scheduler.schedule = partial(self._preempt_some, scheduler.dp_ranks[0], scheduler.schedule)
        return scheduler

    def _preempt_some(self, rank, schedule, *given):
        for request in list(rank.active):
            has_progressed = len(request.tokens) > request.admitted_with
            if request.status is RequestStatus.RUNNING and has_progressed and self._rng.random() < 0.1:
                rank.preempt(request)
        return schedule(*given)

    def _tokens(self, count):
        return self._rng.choices(range(self._limits.vocab_size), k=count)
