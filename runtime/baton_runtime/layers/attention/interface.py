"""The attention backend protocol, and the metadata that a backend plans a step from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import KVScales

Ints = NDArray[np.int32]
Array = TypeVar("Array", Ints, Tensor)

# queries [tokens, heads, width], keys and values [pages, page_size, kv_heads, width] -> like the queries
# Layers with sinks pass those last: a float32 score for each head.
# MLA takes the cache and the expansion [heads, nope + value, rank] -> [tokens, heads, value]
Attend = Callable[..., Tensor]


class AttentionOperands(NamedTuple):
    """MLA has `absorbed` queries [rows, heads, rank], an `out` like them, and no `values`."""

    queries: Tensor
    absorbed: Tensor | None
    keys: Tensor
    values: Tensor | None
    out: Tensor
    sinks: Tensor | None = None

    @classmethod
    def of(cls, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None) -> "AttentionOperands":
        return cls(q, None, keys, values, q.new_empty(q.shape), sinks)


# Attends for some of the queries, and writes their rows of `out`.
AttendInto = Callable[[AttentionOperands], object]

MAX_GRAPH_SEQUENCES, MAX_GRAPH_EXTENDS = 512, 64  # in one step that runs as a CUDA graph


def attend_scaled(attend: Attend, scales: KVScales | None, q: Tensor, *cached: Tensor) -> Tensor:
    """Attention is linear in keys and in values, so no kernel needs the scales of an FP8 cache."""
    if not scales:
        return attend(q, *cached)
    out = attend(q if scales.keys == 1 else q.mul_(scales.keys), *cached)
    return out if scales.values == 1 else out.mul_(scales.values)


class MLAShape(NamedTuple):
    """A cached token is `rank` values that expand to a head's `nope` key and `value`, then a `rotary` key.

    Attention can expand every key, or absorb the expansion into every query and attend to the cache itself.
    """

    rank: int
    nope: int
    rotary: int
    value: int

    def expands(self, queries: int, keys: int) -> bool:
        """Whether expanding takes fewer multiplications, for a sequence's last `queries`."""
        pairs = queries * (keys - (queries - 1) / 2)
        expanded = (keys - queries) * self.rank * (self.nope + self.value)
        expanded_pair, absorbed_pair = self.nope + self.rotary + self.value, 2 * self.rank + self.rotary
        return queries > 1 and expanded + pairs * expanded_pair < pairs * absorbed_pair


class AttentionLimits(NamedTuple):
    page_size: int
    max_sequences: int
    max_tokens: int
    context_length: int


@dataclass(frozen=True)
class AttentionShape:
    """One rank's attention in the layers of one cache group."""

    heads: int
    kv_heads: int
    width: int
    page_size: int
    max_sequences: int
    max_tokens: int
    scale: float | None = None  # of the scores; None is width ** -0.5
    window: int = 0  # how many keys a query sees; 0 is all
    chunked: bool = False  # the window begins at a multiple of its size, and does not slide
    cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    mla: MLAShape | None = None
    sinks: bool = False  # each head's softmax has one more score, which has no value
    gated: bool = False  # a token's queries lie beside as many gates, as well as its keys and values
    fp8_kv: bool = False
    deterministic: bool = True  # or else kernels may cut a query's keys wherever that is fastest


@dataclass(frozen=True, slots=True)
class PagedSequences(Generic[Array]):
    """Sequence i has the queries from `query_starts[i]`, and the `pages` from `page_starts[i]`.

    Its queries are the last of its `lengths[i]` positions, of which `last_page_lengths[i]` are in its last
    page. All are int32, and `pages` may have unused entries at either end. A backend must not load a key that
    lies before the window of a sequence's first query: its page may be another request's by now.
    """

    query_starts: Array
    page_starts: Array
    lengths: Array
    last_page_lengths: Array
    pages: Array


class Queries(NamedTuple):
    tokens: Ints
    outputs: Ints
    positions: Ints
    page_starts: Ints  # of each one's sequence

    @classmethod
    def of(cls, host: PagedSequences[Ints], members: Ints) -> "Queries":
        """All queries of the sequences `members`."""
        ends = host.query_starts[members + 1]
        counts = ends - host.query_starts[members]
        back = np.arange(counts.sum()) - counts.cumsum().repeat(counts)
        owners, tokens = members.repeat(counts), ends.repeat(counts) + back
        return cls(tokens, tokens, host.lengths[owners] + back, host.page_starts[owners])


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """A step's sequences are `decodes` with one query each, then `extends`, then padding.

    Only a `graph` has padding, of sequences and of tokens. What its first plan returned is captured, and must
    follow every later plan with the same padded sizes.
    """

    host: PagedSequences[Ints]
    device: PagedSequences[Tensor]
    decodes: int
    extends: int
    tokens: int
    graph: bool


class AttentionBackend(Protocol):
    name: str
    captures_decodes: bool
    captures_extends: bool

    def fits_graph(self, counts: Sequence[int], lengths: Sequence[int], decodes: int, tokens: int) -> bool:
        """Whether a step with extends can run in the graph of `tokens`, given that its queries can."""
        return True

    def plan(self, metadata: AttentionMetadata) -> Attend: ...


class AttentionKernel(Protocol):
    """Attends to a step's decodes, or to its extends."""

    name: str
    in_mixed_graphs: bool  # whether a graph of it allows the number of decodes and extends to vary

    def plan(self, metadata: AttentionMetadata) -> AttendInto: ...


class SplitAttention(AttentionBackend):
    """Decodes and extends go to different kernels, because an extend kernel pads one query to a tile."""

    captures_decodes = True

    def __init__(self, extend: AttentionKernel, decode: AttentionKernel) -> None:
        self.name = extend.name if extend.name == decode.name else f"{extend.name}+{decode.name}"
        self.captures_extends = extend.in_mixed_graphs and decode.in_mixed_graphs
        self._extend, self._decode = extend, decode

    def plan(self, metadata: AttentionMetadata) -> Attend:
        attend = self.plan_halves(metadata)
        return lambda *given: attend(AttentionOperands.of(*given))

    def plan_halves(self, metadata: AttentionMetadata) -> Callable[[AttentionOperands], Tensor]:
        halves = [self._extend.plan(metadata)] if metadata.extends else []
        if metadata.decodes or metadata.graph:
            halves.append(self._decode.plan(metadata))

        def attend(operands: AttentionOperands) -> Tensor:
            for half in halves:
                half(operands)
            return operands.out

        return attend


class GroupedAttention:
    """A model's attention: a backend for each of its cache groups."""

    def __init__(self, backends: Sequence[AttentionBackend]) -> None:
        self.backends = backends
        self.name = " and windowed ".join(dict.fromkeys(backend.name for backend in backends))
        self.captures_decodes = all(backend.captures_decodes for backend in backends)
        self.captures_extends = all(backend.captures_extends for backend in backends)

    def fits_graph(self, counts: Sequence[int], lengths: Sequence[int], decodes: int, tokens: int) -> bool:
        return all(backend.fits_graph(counts, lengths, decodes, tokens) for backend in self.backends)

    def plan(self, metadata: Sequence[AttentionMetadata]) -> list[Attend]:
        return [backend.plan(each) for backend, each in zip(self.backends, metadata, strict=True)]
