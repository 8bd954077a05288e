"""What each layer declares of its KV cache, and how a model's layers form cache groups.

The layers of a group share one page table. All groups take their pages from one pool, so a page that a
sliding window frees can hold any other group's KV next. Recurrent layers form one more group, which has state
slots in place of pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from baton_runtime.protocol.worker_info import KVRegion

MAX_GROUPS = 8  # each costs a page table and an attention plan in every step


@dataclass(frozen=True)
class FullAttention:
    """A query sees every earlier position."""

    def first_visible(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class SlidingWindow:
    """A query sees the last `size` positions, its own included."""

    size: int

    def first_visible(self, position: int) -> int:
        return max(0, position - self.size + 1)


@dataclass(frozen=True)
class ChunkedAttention:
    """A query sees the positions since the last multiple of `size`."""

    size: int

    def first_visible(self, position: int) -> int:
        return position - position % self.size


CacheKind = FullAttention | SlidingWindow | ChunkedAttention  # those that have pages


@dataclass(frozen=True)
class RecurrentState:
    """A request has one state of a fixed size, whatever its length."""


class CacheTensor(NamedTuple):
    """One tensor of a layer's cache, such as its keys: `width` values for each head of a token or state."""

    name: str
    heads: tuple[int, int]  # this rank's, as a half-open range of the model's
    width: int
    dtype: str  # torch's name for it


class CacheSpec(NamedTuple):
    kind: CacheKind | RecurrentState
    tensors: tuple[CacheTensor, ...]


@dataclass(frozen=True)
class CacheLayout:
    """Which group each of a model's layers is in. That is the same in every parallel layout."""

    groups: tuple[CacheSpec, ...]  # those with full attention come first, and a recurrent state last
    layers: tuple[tuple[int, int], ...]  # each layer's group, and its index among that group's layers

    @classmethod
    def of(cls, specs: Sequence[CacheSpec]) -> Self:
        """Layers with equal specs form groups of about equal depth, so that all pages are equally large.

        They are dealt to their groups in turn, which gives every pipeline stage a like share of each.
        """
        members: dict[CacheSpec, list[int]] = {}
        for layer, spec in sorted(enumerate(specs), key=lambda each: each[1].kind != FullAttention()):
            members.setdefault(spec, []).append(layer)
        recurrent = {spec: members.pop(spec) for spec in list(members) if spec.kind == RecurrentState()}
        depth = _group_depth([len(layers) for layers in members.values()])
        groups: list[CacheSpec] = []
        places: dict[int, tuple[int, int]] = {}
        for spec, layers in (members | recurrent).items():
            count = 1 if spec in recurrent else -(-len(layers) // depth)
            places |= {layer: (len(groups) + n % count, n // count) for n, layer in enumerate(layers)}
            groups += [spec] * count
        return cls(tuple(groups), tuple(places[layer] for layer in range(len(specs))))

    @property
    def kinds(self) -> tuple[CacheKind, ...]:
        """Of the groups that have pages."""
        return tuple(spec.kind for spec in self.groups if not isinstance(spec.kind, RecurrentState))

    @property
    def has_state(self) -> bool:
        return self.groups[-1].kind == RecurrentState()

    def regions(self, layers: range) -> tuple[KVRegion, ...]:
        """The KV of the pipeline stage that has these layers."""
        regions: list[KVRegion] = []
        for group, spec in enumerate(self.groups):
            if own := [index for of, index in self.layers[layers.start : layers.stop] if of == group]:
                span, is_state = (own[0], own[-1] + 1), spec.kind == RecurrentState()
                regions += [
                    KVRegion(t.name, span, t.heads, t.width, t.dtype, group, is_state) for t in spec.tensors
                ]
        return tuple(regions)


def _group_depth(counts: list[int]) -> int:
    """The layers a group has room for: what leaves fewest places empty, and then makes fewest groups."""

    def cost(depth: int) -> tuple[bool, int, int]:
        groups = sum(-(-count // depth) for count in counts)
        return groups > max(MAX_GROUPS, len(counts)), groups * depth, groups

    return min(range(1, max(counts) + 1), key=cost)
