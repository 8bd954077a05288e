"""A fake device that models what each page holds, and objects to every touch by anyone but its owner."""

import random
from itertools import accumulate, count

from baton_runtime.kv_cache.groups import NO_PAGE, window_pages
from baton_runtime.kv_cache.manager import longest_context
from baton_runtime.kv_cache.prefix_hashes import PrefixHashes
from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.protocol.block_hash import prefix_hashes
from baton_runtime.protocol.messages import Logprob, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED, NO_TOKEN, SAMPLE_ONLY, ExtraOutput, ModelRunnerOutput

VOCAB = 50
FULL = (FullAttention(),)
WINDOWED = [
    (SlidingWindow(20),),
    (FullAttention(), SlidingWindow(16)),
    (FullAttention(), SlidingWindow(37), SlidingWindow(37)),
    (FullAttention(), ChunkedAttention(24), ChunkedAttention(24)),
]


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


def random_limits(rng, context_length, kinds=FULL):
    """Pools from exactly what one context needs up, so that preemption and eviction are common."""
    size = rng.choice([1, 3, 8, 16])
    least = next(n for n in count(1) if longest_context(kinds, n, size, context_length) == context_length)
    pages, running = (
        int(least * rng.choice([1, 1, 1.3, 3] if kinds == FULL else [1, 1.3, 2, 3])),
        rng.choice([1, 3, 8, 8]),
    )
    chunk = rng.choice([7, 32, 200])
    return EngineLimits(VOCAB, context_length, pages, size, running, 1000, chunk, cache_kinds=kinds)


def random_orders(rng, number, context_length):
    """Prompts with their parameters. Many repeat or branch off one another, or continue an answer."""
    known = [rng.choices(range(VOCAB), k=context_length)]
    for _ in range(number):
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


def held_by(request):
    pages = {page for table in request.kv.tables for page in (*table.pages, *table.originals.values())}
    return pages - {NO_PAGE}


class Device:
    """All DP ranks of a replica."""

    def __init__(self, scheduler):
        self._scheduler, self._reported = scheduler, set()
        self.ranks = [RankDevice(rank, scheduler.limits, scheduler.pp_size) for rank in scheduler.dp_ranks]

    def run(self, batches):
        return [rank.run(batch) for rank, batch in zip(self.ranks, batches, strict=True)]

    def owner_of(self, kv):
        owners = [request for request in self._scheduler.active() if request.kv is kv]
        assert owners, "a copy touches pages that were released"
        return owners[0]

    def audit(self):
        """The pages in use are those that requests hold, and a router would know the cache exactly."""
        scheduler = self._scheduler
        held = {(request.dp_rank, page) for request in scheduler.active() for page in held_by(request)}
        assert scheduler.pages_in_use == len(held)
        for request in scheduler.active():
            self._assert_holds_only_its_windows(request)
        cached, evicted = scheduler.kv_events.take_changes()
        self._reported = self._reported.difference(evicted).union(cached)
        assert sorted(self._reported) == sorted(scheduler.kv_events.cached())
        if cached or evicted:
            assert self._reported == {block for rank in self.ranks for block in rank.cached_blocks()}

    def assert_idle(self):
        self.audit()
        scheduler, pages = self._scheduler, self._scheduler.limits.pages
        assert (scheduler.num_active, len(scheduler.waiting), scheduler.pages_in_use) == (0, 0, 0)
        for rank in scheduler.dp_ranks:
            assert sorted(rank.cache.pool.allocate(pages)) == list(range(pages))

    def _assert_holds_only_its_windows(self, request):
        """Beside a window, a request may hold the chunks in flight, and what a handoff asks for."""
        limits, size = self._scheduler.limits, self._scheduler.limits.page_size
        in_flight = -(-max(2, self._scheduler.pp_size) * limits.chunk_tokens // size)
        for group, (kind, table) in enumerate(zip(limits.cache_kinds, request.kv.tables, strict=True)):
            if kind != FullAttention():
                asked = len(table.pages) - request.kv.keep_from.get(group, request.max_kv_tokens) // size
                held = len(table.pages) - table.pages.count(NO_PAGE)
                assert held <= max(window_pages(kind, size) + in_flight + 1, asked)


class RankDevice:
    """Checks at the time of each access, which may be long after the scheduler asked for it."""

    def __init__(self, rank, limits, pp_size):
        self._rank, self._limits, self._pp_size, self._size = rank, limits, pp_size, limits.page_size
        self._memory = [[None] * self._size for _ in range(limits.pages)]
        self._tables, self._params, self._last_sampled = {}, {}, {}
        self._sequences = {}
        self._computed, self._hidden = {}, {}  # by row: its next position, and its last one's state
        self._lengths, self._rng = {}, random.Random(0)  # of the rows with logits processors

    def run(self, batch):
        for row, _ in batch.new_rows:
            self._tables[row] = [{} for _ in self._limits.cache_kinds]
            self._computed.pop(row, None)
        for row, group, first, pages in batch.new_pages:
            self._tables[row][group].update(enumerate(pages, first))
        self._params.update(batch.new_params)
        assert set(batch.counts[: batch.decodes]) <= {1}
        assert sum(batch.counts[batch.decodes :]) <= self._limits.chunk_tokens
        for row in batch.ended_processors:
            del self._lengths[row]
        self._lengths.update((row, len(prompt + output)) for row, _, prompt, output in batch.new_processors)
        fed, sampled, extras = iter(batch.tokens), [], {}
        targets = {index: following for index, _, following in batch.prompt_logprobs}
        for index, (row, end, length) in enumerate(zip(batch.rows, batch.ends, batch.counts, strict=True)):
            (request,) = [request for request in self._rank.active if request.row == row]
            tokens = [next(fed) for _ in range(length)]
            if tokens == [LAST_SAMPLED]:
                assert self._pp_size == 1, "a pipeline's first stage does not have that token"
                tokens = [self._last_sampled[row]]
            if is_deferred := tokens in ([SAMPLE_ONLY], [NO_TOKEN]):
                assert self._last_sampled[row] == NO_TOKEN, "no hidden state was kept"
                assert end == self._computed[row] + (tokens == [NO_TOKEN])
                values = [self._hidden[row]]
            else:
                values = self._forward(request, end - length, tokens)
            if index in targets:
                pairs = zip(values, targets[index], strict=False)
                extras[index] = ExtraOutput(prompt_logprobs=[Logprob(hash(pair)) for pair in pairs])
            assert request.needs_logits_processing == (row in self._lengths)
            if self._rng.random() < 0.2 if end == self._lengths.get(row) else is_deferred:
                self._last_sampled[row], self._hidden[row] = NO_TOKEN, values[-1]
                sampled.append(NO_TOKEN)
            elif request.params:
                if end == self._lengths.get(row):
                    self._lengths[row] += 1
                self._last_sampled[row] = next_token(values[-1], self._params[row])
                sampled.append(self._last_sampled[row])
        return ModelRunnerOutput(sampled, extras)

    def _forward(self, request, start, tokens):
        assert start == self._computed.get(request.row, start), "a position is written twice, or left out"
        self._computed[request.row] = start + len(tokens)
        before = [0, *kv_of(request.tokens[:start])][-1]
        values = list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=before))[1:]
        for group, kind in enumerate(self._limits.cache_kinds):
            table = self._tables[request.row][group]
            self.read(group, table, kind.first_visible(start), start, request)
            self.write(group, table, start, values, request)
        return values

    def read(self, group, table, start, end, request):
        """`table` has pages by their entries."""
        size, own = self._size, request.kv.tables[group].pages
        assert all(table[at // size] == own[at // size] for at in range(start, end)), "a read of a freed page"
        cells = [self._memory[table[at // size]][at % size] for at in range(start, end)]
        values = kv_of(request.tokens[:end])[start:]
        assert cells == [(group, value) for value in values], "a read of another prefix's KV"
        return values

    def write(self, group, table, start, values, request):
        size, cache = self._size, self._rank.cache
        touched = {table[at // size] for at in range(start, start + len(values))}
        assert touched <= set(request.kv.tables[group].pages), "a write to a freed page"
        assert all(touched.isdisjoint(each.index.values()) for each in cache.groups), (
            "a write to a cached page"
        )
        for other in self._rank.active:
            assert other is request or touched.isdisjoint(held_by(other)), "a page has two owners"
        for at, value in enumerate(values, start):
            self._memory[table[at // size]][at % size] = group, value
        self._sequences[id(request.tokens)] = request.tokens

    def cached_blocks(self):
        """The hashes of the blocks whose last page the first group has. Every cached page must be right."""
        cache, size = self._rank.cache, self._size
        for tokens in self._sequences.values():
            values, blocks = kv_of(tokens), prefix_hashes(tokens, cache.block_tokens)
            hashes = PrefixHashes(tokens, (), 0, b"").of_pages(len(tokens) // size, size)
            for group, each in enumerate(cache.groups):
                for end, page_hash in zip(count(size, size), hashes):
                    if (page := each.index.get(page_hash)) is not None:
                        assert self._memory[page] == [(group, kv) for kv in values[end - size : end]]
                        if not group and not end % cache.block_tokens:
                            yield blocks[end // cache.block_tokens - 1]
