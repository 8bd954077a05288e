"""The division of a step's attention into items, as `kernels.attention.columns` describes them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention.softmax import SMALLEST_SEGMENT, ends_segment
from baton_runtime.layers.attention.interface import AttentionShape, Queries

Integers = NDArray[np.signedinteger[Any]]

_EDGES = np.arange(SMALLEST_SEGMENT.value, (1 << 24) + 1, SMALLEST_SEGMENT.value)
BOUNDARIES = np.array([0, *_EDGES[ends_segment.fn(_EDGES)]], np.int32)  # segment i begins at entry i
# Sharing cuts queries into more parts, so it must spare at least this share of the keys.
LEAST_SAVING = 0.25
LEAD_HALVINGS, MOST_IMBALANCE = 3, 1.25
EVEN_UNIT = 64  # keys


class Work(NamedTuple):
    table: Integers
    items: Integers
    shared: int = 0  # so many of the last items have the rows of several sequences


class Division(NamedTuple):
    """What a kernel's decodes are divided for."""

    shape: AttentionShape
    own_rows: int  # in a tile for one query
    shared_rows: int  # in a tile for keys that several queries share
    items: int  # so many keep the GPU busy
    parts: int  # the most for which there is memory

    @property
    def group(self) -> int:
        return self.shape.heads // self.shape.kv_heads

    @property
    def can_share(self) -> bool:
        """A window frees pages as it passes them, so its table does not tell who shares them.

        MLA's kernel is bound by its arithmetic where L2 holds the keys, and larger tiles made it slower.
        """
        return not (self.shape.window or self.shape.mla) and self.shared_rows >= 2 * self.group


def divide_prompts(shape: AttentionShape, queries: Queries, counts: Integers, tile_rows: int) -> Work:
    """An item is a tile of one sequence's rows, with all their keys. The sequences have `counts` queries."""
    group, ends = shape.heads // shape.kv_heads, counts.cumsum()
    _, first_rows, end_rows = _tiles((ends - counts) * group, ends * group, tile_rows)
    first, last = first_rows // group, (end_rows - 1) // group
    begins = _earliest(shape, queries.positions[first])
    items = _items(first_rows, end_rows, queries.page_starts[first], begins, queries.positions[last] + 1, 0)
    return Work(_columns(col.QUERY_COLUMNS, *queries[:3], 0, 0, 0), items)


def divide_decodes(division: Division, queries: Queries, pages: Integers) -> Work:
    """A query's first item takes a fair share of all keys, and each later one a segment.

    So few or uneven sequences still fill the GPU.
    """
    if work := _divide_shared(division, queries, pages):
        return work
    begins, ends = _earliest(division.shape, queries.positions), queries.positions + 1
    fair = int((ends - begins).sum()) * -(-division.group // division.own_rows) // division.items
    if not division.shape.deterministic:
        return _divide_evenly(division, queries, begins, (fair // EVEN_UNIT + 1) * EVEN_UNIT)
    fair_ends = begins + _lead_keys(ends - begins, fair)
    firsts, lasts = _segment(begins), _segment(queries.positions)
    leads = np.where(fair_ends >= ends, lasts, np.maximum(_segment(fair_ends) - 1, firsts))
    if int((lasts - leads).sum()) + len(ends) > division.parts:
        leads = np.maximum(leads, lasts + 1 - division.parts // len(ends))
    counts = lasts - leads + 1
    owners = np.arange(len(ends)).repeat(counts)
    segments = np.arange(len(owners)) + (lasts + 1 - counts.cumsum())[owners]
    runs = _Runs(
        owners,
        owners + 1,
        segments,
        np.where(segments == leads[owners], begins[owners], BOUNDARIES[segments]),
    )
    return Work(_table(queries, leads, counts), _run_items(runs, queries, division.group, division.own_rows))


def _lead_keys(seen: Integers, fair: int) -> int:
    """How many keys a query's first item may take. Its program also gets a share of the later items."""
    lead, total = fair, int(seen.sum())
    for _ in range(LEAD_HALVINGS):
        if lead * total + int(np.maximum(seen - lead, 0).sum()) * fair <= MOST_IMBALANCE * fair * total:
            break
        lead //= 2
    return lead


def _divide_evenly(division: Division, queries: Queries, begins: Integers, size: int) -> Work:
    """Into parts of one `size`, whose sums therefore depend on the other queries."""
    ends, group = queries.positions + 1, division.group
    size = max(size, -(-int((ends - begins).max(initial=0)) // (division.parts // max(1, len(ends)))))
    counts = -((begins - ends) // size)
    owners = np.arange(len(ends)).repeat(counts)
    numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    runs, first_rows, end_rows = _tiles(owners * group, (owners + 1) * group, division.own_rows)
    owners, numbers = owners[runs], numbers[runs]
    starts = begins[owners] + numbers * size
    items = _items(
        first_rows,
        end_rows,
        queries.page_starts[owners],
        starts,
        np.minimum(starts + size, ends[owners]),
        numbers,
    )
    return Work(_table(queries, counts * 0, counts), items)


class _Runs(NamedTuple):
    """The queries [firsts, ends) read the same keys, from `begins` to the end of `segments`."""

    firsts: Integers
    ends: Integers
    segments: Integers
    begins: Integers


def _divide_shared(division: Division, queries: Queries, pages: Integers) -> Work | None:
    """Queries that have a segment in the same pages read it together, if that saves enough.

    The prefix cache gives requests the same page only if all before it is the same too. So a segment's last
    page tells who shares it, whether they are a prompt's choices or separate requests.
    """
    size, group, together = division.shape.page_size, division.group, division.shared_rows // division.group
    if not division.can_share or len(queries.tokens) < 2:
        return None
    roots = pages[queries.page_starts[queries.positions >= BOUNDARIES[1]] + (BOUNDARIES[1] - 1) // size]
    if len(set(roots.tolist())) == len(roots):
        return None
    lasts = _segment(queries.positions)
    numbers = np.arange(int(lasts.max()) + 1)[:, None]
    ending = pages.take(queries.page_starts + (BOUNDARIES[numbers + 1] - 1) // size, mode="clip")
    ending = np.where(numbers < lasts, ending, -1)  # [segments, queries]
    order = np.lexsort(ending[::-1])
    queries, lasts, ending = Queries(*(each[order] for each in queries)), lasts[order], ending[:, order]
    joins = np.zeros(ending.shape, bool)  # a query shares this segment with the one before it
    joins[:, 1:] = np.logical_and.accumulate((ending[:, 1:] == ending[:, :-1]) & (ending[:, 1:] >= 0))
    segments, firsts = np.nonzero(~joins)
    ends = np.diff(segments * len(lasts) + firsts, append=joins.size) + firsts
    begins = BOUNDARIES[segments]
    keys = np.maximum(np.minimum(BOUNDARIES[segments + 1], queries.positions[firsts] + 1) - begins, 0)
    read = int((keys * -((firsts - ends) // together)).sum())
    if read > (1 - LEAST_SAVING) * int(queries.positions.sum()):
        return None

    # Queries with the same first segment must end their first item together, within what they all share.
    families = np.flatnonzero(~joins[0])
    depths = np.minimum.reduceat(np.where(joins[0], joins.sum(0), len(joins)), families)
    most = np.minimum(depths[(~joins[0]).cumsum() - 1] - 1, lasts)
    leads = np.minimum(most, max(0, int(_segment(read // (2 * division.items))) - 1))
    if int((lasts - leads + 1).sum()) > division.parts:
        leads = most
    if int((counts := lasts - leads + 1).sum()) > division.parts:
        return None
    runs = _Runs(firsts, ends, segments, np.where(segments == leads[firsts], 0, begins))
    used, alone = (keys > 0) & (segments >= leads[firsts]), ends - firsts == 1
    own, shared = (
        _run_items(_Runs(*(each[chosen] for each in runs)), queries, group, rows)
        for chosen, rows in ((used & alone, division.own_rows), (used & ~alone, together * group))
    )
    return Work(_table(queries, leads, counts), np.concatenate([own, shared]), len(shared))


def _run_items(runs: _Runs, queries: Queries, group: int, tile_rows: int) -> Integers:
    owners, first_rows, end_rows = _tiles(runs.firsts * group, runs.ends * group, tile_rows)
    first, segments = runs.firsts[owners], runs.segments[owners]
    ends = np.minimum(BOUNDARIES[segments + 1], queries.positions[first] + 1)
    return _items(first_rows, end_rows, queries.page_starts[first], runs.begins[owners], ends, segments)


def _tiles(firsts: Integers, ends: Integers, size: int) -> tuple[Integers | slice, Integers, Integers]:
    """Cut each range of rows into tiles. Returns each tile's range, its first row and its end."""
    counts = -((firsts - ends) // size)
    if counts.sum() == len(counts):
        return slice(None), firsts, ends
    owners = np.arange(len(counts)).repeat(counts)
    starts = (firsts - (counts.cumsum() - counts) * size)[owners] + np.arange(len(owners)) * size
    return owners, starts, np.minimum(starts + size, ends[owners])


def _items(
    first_rows: Integers,
    end_rows: Integers,
    page_starts: Integers,
    begins: Integers,
    ends: Integers,
    segments: Integers | int,
) -> Integers:
    """The longest first, so that the last to start end soon."""
    items = _columns(col.ITEM_COLUMNS.value, first_rows, end_rows, page_starts, begins, ends, segments)
    return items.T[(begins - ends).argsort(kind="stable")]


def _table(queries: Queries, leads: Integers, counts: Integers) -> Integers:
    parts = counts * (counts > 1)
    return _columns(col.QUERY_COLUMNS, *queries[:3], parts, parts.cumsum() - parts, leads)


def _columns(count: int, first: Integers, *others: Integers | int) -> Integers:
    array = np.empty((count, len(first)), np.int32)
    for index, column in enumerate((first, *others)):
        array[index] = column
    return array


def _segment(positions: Integers | int) -> Integers:
    found: Integers = BOUNDARIES[1:].searchsorted(positions, "right")
    return found


def _earliest(shape: AttentionShape, positions: Integers) -> Integers:
    if not (window := shape.window):
        return np.zeros_like(positions)
    return positions // window * window if shape.chunked else np.maximum(positions - window + 1, 0)
