"""The choice between MLA's absorbed and expanded forms, and the work of the expanded one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from baton_runtime.layers.attention.interface import Ints, MLAShape, PagedSequences

# An absorbed query is four times as wide, so only so many of a step's extends are, beside its decodes.
MAX_ABSORBED = 2048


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
