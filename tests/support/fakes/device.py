"""A fake device that models what each page holds, and objects to every touch by anyone but its owner."""

import random
from itertools import accumulate

from baton_runtime.protocol.block_hash import prefix_hashes
from baton_runtime.protocol.messages import Logprob, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED, NO_TOKEN, ExtraOutput, ModelRunnerOutput

VOCAB = 50


def kv_of(tokens):
    """As in a real model, a position's KV depends on every token up to it."""
    return list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=0))[1:]


def next_token(kv, params):
    return hash((kv, params.seed)) % VOCAB


def scores_of(prompt):
    return [Logprob(hash(pair)) for pair in zip(kv_of(prompt), prompt[1:], strict=False)]


def undisturbed(prompt, params, context_length):
    output, kv = [], kv_of(prompt)[-1]
    while len(output) < min(params.max_tokens, context_length - len(prompt)):
        output.append(next_token(kv, params))
        if output[-1] in params.stop_token_ids:
            break
        kv = hash((kv, output[-1]))
    return output


def random_limits(rng, context_length):
    """Pools from exactly one context up, so that preemption and eviction are common."""
    size = rng.choice([1, 3, 8, 16])
    pages = -(-int(context_length * rng.choice([1, 1, 1.3, 3])) // size)
    return EngineLimits(
        VOCAB, context_length, pages, size, rng.choice([1, 3, 8, 8]), 1000, rng.choice([7, 32, 200])
    )


def random_orders(rng, count, context_length):
    """Prompts with their parameters. Many repeat or branch off one another, or continue an answer."""
    known = [rng.choices(range(VOCAB), k=context_length)]
    for _ in range(count):
        length = rng.randrange(1, rng.choice([3, 40, 40, context_length, context_length]))
        shared = rng.choice(known)[: rng.choice([0, length, rng.randrange(length)])]
        prompt = shared + rng.choices(range(VOCAB), k=length - len(shared))
        stops = tuple(rng.sample(range(VOCAB), rng.choice([0, 0, 3])))
        params = SamplingParams(
            rng.choice([0, 1, 10, 10, 60, 60, 150, 150]),
            seed=rng.randrange(2),
            stop_token_ids=stops,
            grammar=rng.choice([None, None, "one whose masks are often late"]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        known.append(prompt + undisturbed(prompt, params, context_length))
        yield prompt, params


class Device:
    """All lanes of a replica."""

    def __init__(self, scheduler):
        self._scheduler, self._reported = scheduler, set()
        self._dp_ranks = [
            LaneDevice(dp_rank, scheduler.limits, scheduler.pp_size) for dp_rank in scheduler.dp_ranks
        ]

    def run(self, steps):
        return [dp_rank.run(step) for dp_rank, step in zip(self._dp_ranks, steps, strict=True)]

    def owner_of(self, pages):
        owners = [request for request in self._scheduler.active if request.pages is pages]
        assert owners, "a copy touches pages that were released"
        return owners[0]

    def read(self, pages, start, end, request):
        return self._dp_ranks[request.dp_rank].read(pages, start, end, request)

    def write(self, pages, start, values, request):
        self._dp_ranks[request.dp_rank].write(pages, start, values, request)

    def audit(self):
        """The pages in use are those that requests hold, and a router would know the cache exactly."""
        scheduler = self._scheduler
        held = {
            (request.dp_rank, page) for request in scheduler.active for page in request.pages + request.path
        }
        assert scheduler.pages_in_use == len(held)
        cached, evicted = scheduler.kv_events.take_changes()
        self._reported = self._reported.difference(evicted).union(cached)
        assert sorted(self._reported) == sorted(scheduler.kv_events.digests())
        if cached or evicted:
            assert self._reported == {
                digest for dp_rank in self._dp_ranks for digest in dp_rank.cached_digests()
            }

    def assert_idle(self):
        self.audit()
        scheduler, pages = self._scheduler, self._scheduler.limits.pages
        assert (len(scheduler.active), len(scheduler.waiting), scheduler.pages_in_use) == (0, 0, 0)
        for dp_rank in scheduler.dp_ranks:
            assert sorted(dp_rank.pages.allocate(pages)) == list(range(pages))


class LaneDevice:
    """Checks at the time of each access, which may be long after the scheduler asked for it."""

    def __init__(self, dp_rank, limits, pp_size):
        self._dp_rank, self._limits, self._pp_size, self._size = dp_rank, limits, pp_size, limits.page_size
        self._memory = [[None] * self._size for _ in range(limits.pages)]
        self._tables, self._params, self._last_sampled = {}, {}, {}
        self._sequences = {}
        self._lengths, self._rng = {}, random.Random(0)  # of the shaped rows

    def run(self, step):
        for row, first, pages in step.new_pages:
            self._tables[row] = self._tables.get(row, [])[:first] + pages
        self._params.update(step.new_params)
        assert set(step.counts[: step.decodes]) <= {1}
        assert sum(step.counts[step.decodes :]) <= self._limits.chunk_tokens
        for row in step.unshaped:
            del self._lengths[row]
        self._lengths.update((row, len(prompt + output)) for row, _, prompt, output in step.shaped)
        fed, sampled, extras = iter(step.tokens), [], {}
        targets = {index: following for index, _, following in step.scored}
        for index, (row, end, count) in enumerate(zip(step.rows, step.ends, step.counts, strict=True)):
            (request,) = [request for request in self._dp_rank.active if request.row == row]
            tokens = [next(fed) for _ in range(count)]
            if tokens == [LAST_SAMPLED]:
                assert self._pp_size == 1, "a pipeline's first stage does not have that token"
                tokens = [self._last_sampled[row]]
            context = self.read(self._tables[row], 0, end - count, request)
            values = list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=[0, *context][-1]))
            self.write(self._tables[row], end - count, values[1:], request)
            if index in targets:
                pairs = zip(values[1:], targets[index], strict=False)
                extras[index] = ExtraOutput(prompt_scores=[Logprob(hash(pair)) for pair in pairs])
            assert request.shaped == (row in self._lengths)
            if end == self._lengths.get(row) and self._rng.random() < 0.2:
                self._last_sampled[row] = -5
                sampled.append(NO_TOKEN)
            elif request.params:
                if end == self._lengths.get(row):
                    self._lengths[row] += 1
                self._last_sampled[row] = next_token(values[-1], self._params[row])
                sampled.append(self._last_sampled[row])
        return ModelRunnerOutput(sampled, extras)

    def read(self, pages, start, end, request):
        assert pages == request.pages[: len(pages)], "a read of pages that were released"
        values = [self._memory[pages[at // self._size]][at % self._size] for at in range(start, end)]
        assert values == kv_of(request.tokens[:end])[start:], "a read of another prefix's KV"
        return values

    def write(self, pages, start, values, request):
        touched = set(pages[start // self._size : (start + len(values) - 1) // self._size + 1])
        assert touched <= set(request.pages), "a write to a page that was released"
        assert touched.isdisjoint(request.path), "a write to a cached page"
        for other in self._dp_rank.active:
            assert other is request or touched.isdisjoint(other.pages + other.path), "a page has two owners"
        for at, value in enumerate(values, start):
            self._memory[pages[at // self._size]][at % self._size] = value
        self._sequences[id(request.tokens)] = request.tokens

    def cached_digests(self):
        pages = self._dp_rank.pages
        for tokens in self._sequences.values():
            path = pages.match(tokens, len(tokens))
            prefix = tokens[: len(path) * self._size]
            assert [kv for page in path for kv in self._memory[page]] == kv_of(prefix), "the cache is wrong"
            yield from prefix_hashes(prefix, pages.block_tokens)
