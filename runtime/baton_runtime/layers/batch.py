"""What a forward pass is given beside its embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = TypeVar("Array", NDArray[np.int32], Tensor)

# queries [tokens, heads, width], keys and values [pages, page_size, kv_heads, width] -> like the queries
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Sequences(Generic[Array]):
    """Sequence i has the queries from `query_starts[i]`, and the `pages` from `page_starts[i]`.

    Its queries are the last of its `lengths[i]` positions, of which `last_page_lengths[i]` are in its last
    page. All are int32, and `pages` may have an unused tail.
    """

    query_starts: Array
    page_starts: Array
    lengths: Array
    last_page_lengths: Array
    pages: Array


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    width: int
    page_size: int
    max_sequences: int


class AttentionBackend(Protocol):
    name: str
    capturable: bool

    def plan(
        self, host: Sequences[NDArray[np.int32]], device: Sequences[Tensor], decodes: int, graph: bool
    ) -> Attend:
        """Prepare causal attention for one step, whose first `decodes` sequences have one query each.

        With `graph`, all have, and a CUDA graph of the first plan of this size must follow each later one.
        """


@dataclass(frozen=True, slots=True)
class Batch:
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * page_size + offset, where each token's KV goes
    wanted: Tensor | None  # the tokens whose hidden states are wanted; None is all
    cache: Mapping[str, Sequence[Tensor]]  # by region and layer: [pages, page_size, heads, width]
    attend: Attend
