"""The division of decodes into items, whose parts must add up to each query's keys in the fixed order."""

from collections import defaultdict

import numpy as np
import pytest

from baton_runtime.kernels.attention.hopper import MOST_DRAFTS
from baton_runtime.layers.attention.interface import AttentionShape, Queries
from baton_runtime.layers.attention.work import BOUNDARIES, Division, divide_decodes
from baton_runtime.options import EngineOptions


def family_tree(rng, count, page_size):
    """Lengths and page tables. Most sequences begin with some whole pages of an earlier one."""
    lengths, tables, fresh = [], [], 0
    for _ in range(count):
        parent = rng.integers(len(tables)) if tables and rng.random() < 0.8 else None
        most = 0 if parent is None else (lengths[parent] - 1) // page_size
        table = tables[parent][: most if rng.random() < 0.7 else rng.integers(most + 1)] if most else []
        lengths.append(len(table) * page_size + int(rng.integers(1, 300 if table else 6000)))
        own = -(-lengths[-1] // page_size) - len(table)
        tables.append([*table, *range(fresh, fresh := fresh + own)])
    return lengths, tables


def divided(division, lengths, tables):
    starts, pages = np.cumsum([0, *map(len, tables)])[:-1], np.concatenate(tables)
    tokens = np.arange(len(lengths))
    return divide_decodes(division, Queries(tokens, tokens, np.array(lengths) - 1, starts), pages), pages


def test_segments_keep_their_published_sizes():
    sizes = dict(zip(BOUNDARIES.tolist(), np.diff(BOUNDARIES).tolist(), strict=False))
    expected = {0: 128, 896: 128, 1024: 256, 1792: 256, 2048: 512, 65024: 512, 65536: 1024, 131072: 2048}
    assert {start: sizes[start] for start in expected} == expected


def test_hopper_waits_for_the_keys_of_as_many_drafts_as_a_step_may_write():
    allowed = EngineOptions.model_json_schema()["properties"]["speculativeNumSteps"]["maximum"]
    assert MOST_DRAFTS.value >= allowed


@pytest.mark.parametrize("seed", range(60))
def test_every_head_gets_its_own_keys_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    count, size, group = (
        int(rng.integers(1, 24)),
        int(rng.choice([1, 5, 16, 256])),
        int(rng.choice([1, 7, 20])),
    )
    shape = AttentionShape(group, 1, 64, size, count, 0, window=int(rng.choice([0, 0, 0, 700])))
    division = Division(shape, 16, 64, int(rng.choice([2, 40, 400])), count * int(rng.choice([1, 3, 100])))
    lengths, tables = family_tree(rng, count, size)
    work, pages = divided(division, lengths, tables)
    tokens, _, positions, parts, first_parts, leads = work.table.tolist()

    assert sorted(tokens) == list(range(count)) and positions == [lengths[token] - 1 for token in tokens]
    assert first_parts == np.cumsum([0, *parts[:-1]]).tolist() and sum(parts) <= division.parts
    seen = defaultdict(list)
    for index, (first_row, end_row, page_start, begin, end, segment) in enumerate(work.items.tolist()):
        assert 0 < end_row - first_row <= (16 if index < len(work.items) - work.shared else 64)
        assert BOUNDARIES[segment] < end <= BOUNDARIES[segment + 1]
        read = slice(begin // size, (end - 1) // size + 1)
        for row in range(first_row, end_row):
            seen[row].append((segment - leads[row // group], begin, end))
        for query in range(first_row // group, (end_row - 1) // group + 1):
            assert pages[page_start:][read].tolist() == tables[tokens[query]][read]
    for row in range(count * group):
        numbers, begins, ends = zip(*sorted(seen[row]), strict=True)
        length, lead = positions[row // group] + 1, leads[row // group]
        assert numbers == tuple(range(parts[row // group] or 1))
        assert begins[0] == (max(0, length - shape.window) if shape.window else 0) and ends[-1] == length
        assert list(begins[1:]) == list(ends[:-1]) == BOUNDARIES[lead + 1 : lead + len(ends)].tolist()


def test_a_shared_prefix_is_read_once_for_each_tile_of_queries():
    shape, prefix = AttentionShape(4, 1, 64, 16, 32, 0), list(range(256))
    tables = [[*prefix, 1000 + index] for index in range(32)]
    work, _ = divided(Division(shape, 16, 64, 40, 1000), [4100] * 32, tables)
    assert (work.items[:, 4] - work.items[:, 3]).sum() == 2 * 4096 + 32 * 4


def test_a_short_shared_prefix_does_not_cut_up_long_sequences():
    tables = [[*range(8), *range(1000 * index, 1000 * index + 192)] for index in range(1, 33)]
    work, _ = divided(Division(AttentionShape(4, 1, 64, 16, 32, 0), 16, 64, 8, 1000), [3200] * 32, tables)
    assert (len(work.items), work.shared) == (32, 0)
