"""The transfer plan: which rank packs what, and which reads it, between any two parallel layouts.

Ranks are counted within their DP rank. Offsets and sizes are bytes for each token, so a plan fits any chunk.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from baton_runtime.protocol.messages import KVRegion

Parts = tuple[KVRegion, ...]  # packed one after another
KVLayout = tuple[Parts, ...]  # for each rank of a DP rank
Checksums = tuple[tuple[int, ...], ...]  # for each part of a layout


class LayoutMismatch(Exception):
    """The source does not have exactly what the destination needs."""


class ReadSpan(NamedTuple):
    source: int
    offset: int
    size: int


@dataclass(frozen=True)
class TransferPlan:
    packs: KVLayout  # what each source rank puts in its slot
    reads: tuple[tuple[ReadSpan, ...], ...]  # how each destination rank fills its slot
    unpacks: KVLayout  # and what that then holds
    token_bytes: int  # of all reads
    origins: tuple[tuple[tuple[int, int], ...], ...]  # where each part of `unpacks` is in `packs`

    def expected(self, packed: Checksums) -> Checksums:
        """The checksums of `unpacks`, from those of `packs`."""
        return tuple(tuple(packed[rank][index] for rank, index in parts) for parts in self.origins)


def overlap(one: KVRegion, other: KVRegion) -> KVRegion | None:
    if (one.name, one.group, one.width, one.dtype) != (other.name, other.group, other.width, other.dtype):
        return None
    layers = max(one.layers[0], other.layers[0]), min(one.layers[1], other.layers[1])
    heads = max(one.heads[0], other.heads[0]), min(one.heads[1], other.heads[1])
    if layers[0] >= layers[1] or heads[0] >= heads[1]:
        return None
    return KVRegion(one.name, layers, heads, one.width, one.dtype, one.group)


def size_of(parts: Parts) -> int:
    return sum(part.token_bytes for part in parts)


@lru_cache(256)
def can_pack(layout: KVLayout, packs: KVLayout) -> bool:
    """Whether each rank has the parts that a peer asks of it, and room for them in a slot."""
    return len(layout) == len(packs) and all(
        all(any(overlap(region, part) == part for region in held) for part in parts)
        and size_of(parts) <= size_of(held)
        for held, parts in zip(layout, packs, strict=True)
    )


@lru_cache(256)
def plan_reads(source: KVLayout, destination: KVLayout, turn: int) -> TransferPlan:
    """The source packs in the destination's shape, so that what one rank needs of another is one piece.

    Ranks that hold the same region take its readers in turn, beginning with the `turn`th of them.
    """
    copies: dict[KVRegion, tuple[int, ...]] = defaultdict(tuple)
    for rank, regions in enumerate(source):
        for region in regions:
            copies[region] += (rank,)
    readers: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)  # of these holders: each one's number
    offsets: list[dict[KVRegion, int]] = [{} for _ in source]
    reads, unpacks, origins = [], [], []
    for rank, needs in enumerate(destination):
        found: list[tuple[int, int, KVRegion]] = []
        for need in needs:
            shares = [(part, holders) for held, holders in copies.items() if (part := overlap(held, need))]
            if size_of(tuple(part for part, _ in shares)) != need.token_bytes:
                raise LayoutMismatch(f"its ranks do not hold {need} exactly once")
            for part, holders in shares:
                number = readers[holders].setdefault(rank, len(readers[holders]))
                holder = holders[(turn + number) % len(holders)]
                offset = offsets[holder].setdefault(part, size_of(tuple(offsets[holder])))
                found.append((holder, offset, part))
        # Each begins at another source, so that they do not all queue at the first.
        found.sort(key=lambda entry: ((entry[0] - rank) % len(source), entry[1]))
        reads.append(_joined([ReadSpan(holder, offset, part.token_bytes) for holder, offset, part in found]))
        unpacks.append(tuple(part for *_, part in found))
        origins.append(tuple((holder, list(offsets[holder]).index(part)) for holder, _, part in found))
    total = sum(span.size for spans in reads for span in spans)
    return TransferPlan(tuple(map(tuple, offsets)), tuple(reads), tuple(unpacks), total, tuple(origins))


def _joined(spans: list[ReadSpan]) -> tuple[ReadSpan, ...]:
    joined: list[ReadSpan] = []
    for span in spans:
        if joined and (joined[-1].source, joined[-1].offset + joined[-1].size) == (span.source, span.offset):
            joined[-1] = joined[-1]._replace(size=joined[-1].size + span.size)
        else:
            joined.append(span)
    return tuple(joined)
