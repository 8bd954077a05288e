"""The transfer plan: which rank packs what, and which reads it, between any two parallel layouts.

Ranks are counted within their DP rank. Offsets and sizes are bytes for each token, so a plan fits any chunk.
A piece of a recurrent state is planned like one token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import le, sub
from typing import NamedTuple

from msgspec.structs import replace

from baton_runtime.protocol.worker_info import KVRegion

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
    if _format(one) != _format(other):
        return None
    layers = max(one.layers[0], other.layers[0]), min(one.layers[1], other.layers[1])
    heads = max(one.heads[0], other.heads[0]), min(one.heads[1], other.heads[1])
    if layers[0] >= layers[1] or heads[0] >= heads[1]:
        return None
    return replace(one, layers=layers, heads=heads)


def _format(region: KVRegion) -> tuple[object, ...]:
    return region.name, region.group, region.width, region.dtype, region.is_state


def size_of(parts: Parts) -> int:
    return sum(part.token_bytes for part in parts)


def layer_bytes(parts: Parts, layer: int) -> int:
    return sum(part.token_bytes // part.shape[0] for part in parts if layer in range(*part.layers))


def concatenate(layouts: Sequence[KVLayout]) -> KVLayout:
    """Each rank's parts of them all."""
    return tuple(tuple(chain(*parts)) for parts in zip(*layouts, strict=True))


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


def plan_chunk(runs: Sequence[tuple[TransferPlan, int]]) -> TransferPlan:
    """Each of these plans for so many tokens, one behind another in the slots, as if all were one token."""
    first = runs[0][0]
    packed_bytes, packed_parts = [0] * len(first.packs), [0] * len(first.packs)  # by source rank
    reads: list[list[ReadSpan]] = [[] for _ in first.reads]
    origins: list[list[tuple[int, int]]] = [[] for _ in first.reads]
    for plan, tokens in runs:
        for rank, (spans, places) in enumerate(zip(plan.reads, plan.origins, strict=True)):
            for source, offset, size in spans:
                reads[rank].append(ReadSpan(source, packed_bytes[source] + offset * tokens, size * tokens))
            origins[rank] += [(source, packed_parts[source] + index) for source, index in places]
        for source, parts in enumerate(plan.packs):
            packed_bytes[source] += size_of(parts) * tokens
            packed_parts[source] += len(parts)
    return TransferPlan(
        concatenate([plan.packs for plan, _ in runs]),
        tuple(map(_joined, reads)),
        concatenate([plan.unpacks for plan, _ in runs]),
        sum(plan.token_bytes * tokens for plan, tokens in runs),
        tuple(map(tuple, origins)),
    )


def cut_state(destination: KVLayout, slots: Sequence[tuple[Parts, int]]) -> list[KVLayout]:
    """Cut a state into few pieces of whole layers. The last to be filled, which has most room, comes first.

    `slots` has what each rank of both sides holds of the state, and the size of its slots. A layer goes into
    the first piece that has room on all its ranks, so pipeline stages work on the same piece side by side.
    """
    pieces: list[tuple[list[int], list[int]]] = []  # each one's layers, and the room left on each rank
    for layer in range(max((part.layers[1] for parts in destination for part in parts), default=0)):
        sizes = [layer_bytes(parts, layer) for parts, _ in slots]
        piece = next((p for p in pieces if all(map(le, sizes, p[1]))), None)
        if not piece:
            pieces.append(piece := ([], [room for _, room in slots]))
        piece[0].append(layer)
        piece[1][:] = map(sub, piece[1], sizes)
    return [tuple(_of_layers(parts, layers) for parts in destination) for layers, _ in reversed(pieces)]


def _of_layers(regions: Parts, layers: list[int]) -> Parts:
    firsts = [layer for layer in layers if layer - 1 not in layers]
    ends = [layer + 1 for layer in layers if layer + 1 not in layers]
    runs = zip(firsts, ends, strict=True)
    return tuple(
        part for run in runs for region in regions if (part := overlap(region, replace(region, layers=run)))
    )


def _joined(spans: list[ReadSpan]) -> tuple[ReadSpan, ...]:
    joined: list[ReadSpan] = []
    for span in spans:
        if joined and (joined[-1].source, joined[-1].offset + joined[-1].size) == (span.source, span.offset):
            joined[-1] = joined[-1]._replace(size=joined[-1].size + span.size)
        else:
            joined.append(span)
    return tuple(joined)
