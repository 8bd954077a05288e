"""A fake device that models each page and state, and objects to every touch by anyone but its owner."""

import random
from collections import Counter
from functools import lru_cache
from itertools import accumulate, chain, count

from msgspec.structs import replace

from baton_runtime.kv_cache.groups import NO_PAGE, window_pages
from baton_runtime.kv_cache.manager import longest_context
from baton_runtime.kv_cache.prefix_hashes import PrefixHashes
from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.kv_cache.states import MIN_STATES, NO_STATE
from baton_runtime.protocol.block_hash import prefix_hashes, snapshot_hash, with_salt
from baton_runtime.protocol.messages import FairShare, Logprob, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED, NO_TOKEN, SAMPLE_ONLY, ExtraOutput, ModelRunnerOutput
from tests.support.fakes.adapter_device import AdapterDevice, salt_of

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
    return list(_cached_kv(tuple(tokens)))


@lru_cache(4096)
def _cached_kv(tokens):
    """The checks ask for a sequence again at each step, with a few more tokens."""
    start = max(len(tokens) - 1, 0) // 16 * 16
    *known, last = _cached_kv(tokens[:start]) if start else (0,)
    values = accumulate(tokens[start:], lambda kv, token: hash((kv, token)), initial=last)
    return (*known, *values)[not start :]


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


@lru_cache
def _least_pages(kinds, size, context_length):
    return next(n for n in count(1) if longest_context(kinds, n, size, context_length) == context_length)


def random_limits(rng, context_length, kinds=FULL, recurrent=False):
    """Pools from exactly what one context needs up, so that preemption and eviction are common."""
    size = rng.choice([1, 4, 8, 16] if recurrent else [1, 3, 8, 16])
    least = _least_pages(kinds, size, context_length)
    pages, running = (
        int(least * rng.choice([1, 1, 1.3, 3] if kinds == FULL else [1, 1.3, 2, 3])),
        rng.choice([1, 3, 8, 8]),
    )
    chunk = rng.choice([7, 32, 200])
    states = rng.choice([MIN_STATES, running + 1, 4 * running, 100]) if recurrent else 0
    given = VOCAB, context_length, pages, size, running, 1000, chunk
    return EngineLimits(*given, cache_kinds=kinds, states=states)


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


def random_share(rng):
    """Most are one heavy user's, whom the others then preempt."""
    if rng.random() < 0.5:
        return FairShare("heavy", group=rng.randrange(2))
    tenant, weight, is_batch = rng.choice([("heavy", 1, False), ("default", 3, False), ("night", 1, True)])
    return FairShare(tenant, weight, is_batch, rng.randrange(2), priority=rng.choice([0, 0, 0, -1]))


def held_by(request):
    pages = set()
    for table in request.kv.tables:
        pages.update(table.pages, table.originals.values())
    pages.discard(NO_PAGE)
    return pages


def states_held_by(request):
    state = request.kv.state
    slots = {state.slot, state.source, *(each.slot for each in state.pending)} if state else set()
    return slots - {None, NO_STATE}


def continued(request, length):
    """A request's first tokens, with those that steps in flight will give it."""
    tokens = request.tokens[:length]
    return (
        tokens + undisturbed(tokens, replace(request.params, max_tokens=length, stop_token_ids=()), length)
        if len(tokens) < length
        else tokens
    )


@lru_cache(1024)
def _last_hash(tokens, salt, page_size):
    assert not len(tokens) % page_size
    return PrefixHashes(list(tokens), (), 0, salt).of_pages(len(tokens) // page_size, page_size)[-1]


class Device:
    """All DP ranks of a replica. `outsiders` has sets of requests that hold memory, and are not scheduled."""

    def __init__(self, scheduler, outsiders=()):
        self._scheduler, self._outsiders, self._reported = scheduler, outsiders, set()
        self._adapters = AdapterDevice(scheduler)
        self.ranks = [RankDevice(rank, scheduler.limits, scheduler.pp_size) for rank in scheduler.dp_ranks]

    def run(self, batches):
        self._adapters.run(batches)
        return [rank.run(batch) for rank, batch in zip(self.ranks, batches, strict=True)]

    def owner_of(self, kv):
        owners = [
            request for request in chain(self._scheduler.active(), *self._outsiders) if request.kv is kv
        ]
        assert owners, "a copy touches pages that were released"
        return owners[0]

    def audit(self):
        """The pages in use are those that requests hold, and a router would know the cache exactly."""
        scheduler = self._scheduler
        holders = list(chain(scheduler.active(), *self._outsiders))
        held = {(request.dp_rank, page) for request in holders for page in held_by(request)}
        assert scheduler.pages_in_use == len(held)
        held = {(request.dp_rank, slot) for request in holders for slot in states_held_by(request)}
        assert scheduler.states_in_use == len(held)
        for rank in self.ranks:
            rank.assert_snapshots_are_right()
        for request in scheduler.active():
            self._assert_holds_only_its_windows(request)
        self._assert_accounts_are_right()
        self._adapters.audit()
        cached, evicted = scheduler.kv_events.take_changes()
        self._reported = self._reported.difference(evicted).union(cached)
        assert sorted(self._reported) == sorted(scheduler.kv_events.cached())
        if cached or evicted:
            assert self._reported == {block for rank in self.ranks for block in rank.cached_blocks()}

    def assert_idle(self):
        self.audit()
        scheduler, pages = self._scheduler, self._scheduler.limits.pages
        assert (scheduler.num_active, len(scheduler.waiting), scheduler.pages_in_use) == (0, 0, 0)
        assert not (scheduler.parked.requests or scheduler.adapters.bytes_in_use)
        assert not (
            scheduler.accounts.flows or scheduler.accounts.root.children or scheduler.waiting.reserved
        )
        for rank in scheduler.dp_ranks:
            assert not rank.leaving
            assert sorted(rank.cache.pool.allocate(pages)) == list(range(pages))
            if states := rank.cache.states:
                assert sorted(states.pool.allocate(states.pool.total)) == list(range(states.pool.total))

    def _assert_accounts_are_right(self):
        """Each slot is free or one request's, and each request is in its own accounts alone."""
        scheduler = self._scheduler
        for rank in scheduler.dp_ranks:
            rows = rank.free_rows + [request.row for request in rank.active]
            assert sorted(rows) == list(range(scheduler.limits.max_running))
        active = Counter(account for request in scheduler.active() for account in request.flow.accounts)
        waiting = Counter(account for request in scheduler.waiting for account in request.flow.accounts)
        parents = [scheduler.accounts.root]
        for parent in parents:
            parents += (children := parent.children.values())
            assert {child for *_, child in parent.backlog} == {child for child in children if waiting[child]}
            assert set(parent.crowded) == {child for child in children if active[child] > 1}
            assert parent.total_weight == sum(child.weight for child in children)
            for child in children:
                assert (len(child.active), child.waiting) == (active[child], waiting[child])
                assert child.requests == active[child] + waiting[child] > 0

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
        self._page_salts, self._state_salts = {}, {}  # of their last writers, with their adapters
        # Each state slot's tokens, each row's slots, and the slots that this step's rows start from.
        self._states, self._state_slots, self._sources = {NO_STATE: []}, {}, {}
        self._computed, self._hidden = {}, {}  # by row: its next position, and its last one's state
        self._lengths, self._rng = {}, random.Random(0)  # of the rows with logits processors

    def run(self, batch):
        for row, _ in batch.new_rows:
            self._tables[row] = [{} for _ in self._limits.cache_kinds]
            self._computed.pop(row, None)
        for row, group, first, pages in batch.new_pages:
            self._tables[row][group].update(enumerate(pages, first))
        self._params.update(batch.new_params)
        self._state_slots.update((row, slots) for row, *slots in batch.new_states)
        self._sources = {batch.rows[index]: source for index, source in batch.state_sources}
        assert set(batch.counts[: batch.decodes]) <= {1}
        assert sum(batch.counts[batch.decodes :]) <= self._limits.chunk_tokens
        for row in batch.ended_processors:
            del self._lengths[row]
        self._lengths.update((row, len(prompt + output)) for row, _, prompt, output in batch.new_processors)
        if batch.verification:
            return self._verify(batch)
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

    def _verify(self, batch):
        """It accepts any number of drafts, and goes on past a stop token."""
        depth, runs = batch.verification.depth, []
        for row, position, _ in batch.verification.starts:
            assert position == self._computed[row]
        for row, bound in zip(batch.rows, batch.ends, strict=True):
            (request,) = [request for request in self._rank.active if request.row == row]
            start = self._computed[row]
            end = min(bound, start + self._rng.randint(row not in self._lengths, depth + 1))
            tokens = continued(request, end + 1)
            if start < end:
                self._forward(request, start, tokens[start:end])
            self._last_sampled[row] = tokens[end]
            if row in self._lengths:
                self._lengths[row] = end + 1
            runs.append(tokens[start + 1 :] + [NO_TOKEN] * (depth + 1 - end + start))
        return ModelRunnerOutput([token for column in zip(*runs, strict=True) for token in column])

    def _forward(self, request, start, tokens):
        assert start == self._computed.get(request.row, start), "a position is written twice, or left out"
        self._computed[request.row] = start + len(tokens)
        before = [0, *kv_of(continued(request, start))][-1]
        values = list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=before))[1:]
        for group, kind in enumerate(self._limits.cache_kinds):
            table = self._tables[request.row][group]
            self.read(group, table, kind.first_visible(start), start, request)
            self.write(group, table, start, values, request)
        if self._limits.states:
            slot, snapshot, snapshot_at = self._state_slots[request.row]
            seen = self.read_state(self._sources.get(request.row, slot), start, request) + tokens
            self.write_state(slot, seen, request)
            if start < snapshot_at <= len(seen):
                self.write_state(snapshot, seen[:snapshot_at], request)
        return values

    def read_state(self, slot, position, request):
        """A state is the tokens that it has seen."""
        assert slot == NO_STATE or slot in states_held_by(request), "a read of a freed state"
        assert self._states[slot] == continued(request, position), "a read of another prefix's state"
        assert slot == NO_STATE or self._state_salts[slot] == salt_of(request), "another adapter's state"
        return self._states[slot]

    def write_state(self, slot, tokens, request):
        owners = [other for other in {request, *self._rank.active} if slot in states_held_by(other)]
        assert owners == [request], "a write to a state that is not the request's alone"
        assert slot not in self._rank.cache.states.index.values(), "a write to a cached snapshot"
        self._states[slot], self._state_salts[slot] = tokens, salt_of(request)

    def contents(self, place, is_state):
        """Of a page or a state slot, whoever has it now."""
        return self._states.get(place) if is_state else list(self._memory[place])

    def assert_snapshots_are_right(self):
        index = self._rank.cache.states.index if self._limits.states else {}
        for page_hash, slot in index.items():
            tokens, salt = self._states[slot], self._state_salts[slot]
            assert page_hash == _last_hash(tuple(tokens), salt, self._size), "a snapshot of another prefix"

    def read(self, group, table, start, end, request):
        """`table` has pages by their entries."""
        size, own = self._size, request.kv.tables[group].pages
        entries = range(start // size, -(-end // size) if start < end else 0)
        pages = list(map(table.__getitem__, entries))
        assert pages == list(own[entries.start : entries.stop]), "a read of a freed page"
        cells = list(chain.from_iterable(map(self._memory.__getitem__, pages)))[start % size :][: end - start]
        values = kv_of(continued(request, end))[start:]
        assert cells == [(group, value) for value in values], "a read of another prefix's KV"
        salts = {self._page_salts[table[at // size]] for at in range(start, end, size)}
        assert salts <= {salt_of(request)}, "a read of another adapter's KV"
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
        self._page_salts |= dict.fromkeys(touched, salt := salt_of(request))
        self._sequences[id(request.tokens)] = request.tokens, salt

    def cached_blocks(self):
        """The hashes of the blocks whose last page the first group has, and of the snapshots.

        Every cached page must be right.
        """
        cache, size = self._rank.cache, self._size
        for slot in cache.states.index.values() if cache.states else ():
            yield snapshot_hash(
                prefix_hashes(with_salt(self._states[slot], self._state_salts[slot]), cache.block_tokens)[-1]
            )
        for tokens, salt in self._sequences.values():
            values, blocks = kv_of(tokens), prefix_hashes(with_salt(tokens, salt), cache.block_tokens)
            hashes = PrefixHashes(tokens, (), 0, salt).of_pages(len(tokens) // size, size)
            for group, each in enumerate(cache.groups):
                for end, page_hash in zip(count(size, size), hashes):
                    if (page := each.index.get(page_hash)) is not None:
                        assert self._memory[page] == [(group, kv) for kv in values[end - size : end]]
                        if not group and not end % cache.block_tokens:
                            yield blocks[end // cache.block_tokens - 1]
