"""The MLA kernels' metadata, and the choice between the absorbed and expanded forms."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_runtime.layers.attention.interface import MLAShape, PagedSequences

Ints = NDArray[np.int32]

# An absorbed query is four times as wide, so only so many of a step's extends are, beside its decodes.
MAX_ABSORBED = 2048
PART_KEYS = 64  # a part of a query's keys is a multiple of this


class MLAPass(NamedTuple):
    """Keys that are expanded together."""

    slots: Ints
    tiles: Ints  # as `kernels.attention.mla.expanded` takes them


def divide(
    mla: MLAShape, counts: Sequence[int], lengths: Sequence[int], decodes: int
) -> tuple[list[int], list[int]]:
    """The extends to absorb, and those to expand."""
    absorbed, expanded, budget = [], [], MAX_ABSORBED
    for index in range(decodes, len(counts)):
        if counts[index] > budget or mla.expands(counts[index], lengths[index]):
            expanded.append(index)
        else:
            absorbed.append(index)
            budget -= counts[index]
    return absorbed, expanded


def tokens_of(host: PagedSequences[Ints], members: Ints) -> tuple[Ints, Ints]:
    """The tokens of these sequences, and the sequence of each."""
    counts = host.query_starts[members + 1] - host.query_starts[members]
    owners = members.repeat(counts)
    return (host.query_starts[members + 1] - counts.cumsum()).repeat(counts) + np.arange(len(owners)), owners


def parts_of(host: PagedSequences[Ints], members: Ints, spare: int) -> tuple[Ints, Ints]:
    """Rows for `kernels.attention.mla.absorbed`, and where each query's rows of partial results start.

    Keys are cut into parts of equal length, so that few or uneven queries still fill the GPU. There are at
    most `spare` more parts than queries, and at most twice `spare` partial results.
    """
    tokens, owners = tokens_of(host, members)
    seen = host.lengths[owners] - (host.query_starts[owners + 1] - tokens) + 1
    size = max(1, -(-int(seen.sum()) // (spare * PART_KEYS))) * PART_KEYS
    counts = -(-seen // size)
    queries = np.arange(len(tokens)).repeat(counts)
    begins = (np.arange(len(queries)) - (counts.cumsum() - counts)[queries]) * size
    partial = counts[queries] > 1
    ends, part_rows = np.minimum(begins + size, seen[queries]), np.where(partial, partial.cumsum() - 1, -1)
    rows = np.stack([queries, tokens[queries], host.page_starts[owners[queries]], begins, ends, part_rows], 1)
    return rows, np.concatenate([[0], np.where(counts > 1, counts, 0).cumsum()])


def passes_of(
    host: PagedSequences[Ints], members: list[int], page_size: int, most: int, step: int
) -> Iterator[MLAPass]:
    """Expanded keys are large, so a pass has at `most` so many. A tile has up to `step` queries."""
    slots: list[Ints] = []
    tiles: list[tuple[int, ...]] = []
    used = 0

    def finish() -> MLAPass:
        longest_first = sorted(tiles, key=lambda tile: tile[2] - tile[3])
        return MLAPass(np.concatenate(slots), np.array(longest_first, np.int32))

    for index in members:
        length, end_token = int(host.lengths[index]), int(host.query_starts[index + 1])
        prefix, begin = length - end_token + int(host.query_starts[index]), 0
        while begin < length:
            end, shift = min(length, begin + most - used), used - begin
            pages, offsets = np.divmod(np.arange(begin, end), page_size)
            slots.append(host.pages[host.page_starts[index] + pages] * page_size + offsets)
            for first in range(max(prefix, begin), length, step):  # earlier queries see none of these keys
                count = min(step, length - first)
                last_row = min(end, first + count) + shift
                tiles.append((end_token - length + first, count, used, last_row, first + shift, begin > 0))
            begin, used = end, end + shift
            if used == most:
                yield finish()
                slots, tiles, used = [], [], 0
    if used:
        yield finish()
