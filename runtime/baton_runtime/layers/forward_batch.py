"""The forward batch: the positions, KV slots and attention plans that a forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton_runtime.layers.attention.interface import Attend
from baton_runtime.layers.recurrent.interface import Scan
from baton_runtime.layers.token_adapters import TokenAdapters
from baton_runtime.parallel.dp_gather import NO_DP, DPGather


class LayerCache(NamedTuple):
    group: int  # its cache group, which has the batch's `slots` and `attend` of that index
    tensors: tuple[Tensor, ...]  # in the order of its `CacheSpec`: [pages, page_size, heads, width]


class ImageEmbeddings(NamedTuple):
    """What the vision encoder has made of a step's images."""

    is_image: Tensor  # bool [tokens, 1]
    embeddings: Tensor  # [tokens, hidden]
    deepstack: Tensor  # [layers, tokens, hidden]: added to the first layers' outputs. Zero for text.

    def overlay(self, x: Tensor) -> Tensor:
        """x: [tokens, hidden], the embeddings of the step's token ids."""
        return self.embeddings.where(self.is_image, x)


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    positions: Tensor  # [tokens]: rows of the cos/sin cache. Under M-RoPE, images shift them.
    slots: Sequence[Tensor]  # by cache group, [tokens]: page * page_size + offset, where each token's KV goes
    logits_indices: Tensor | None  # the tokens whose hidden states the model returns; None is all
    cache: Sequence[LayerCache]  # by the pipeline stage's layer
    attend: Sequence[Attend]  # by cache group
    num_actual_tokens: Tensor | None = None  # [1]: how many tokens come before the padding; None is all
    dp_gather: DPGather = NO_DP
    variants: Tensor | None = None  # int32 [tokens], if the model has LongRoPE
    adapters: TokenAdapters | None = None  # None if no token of the step has one
    scan: Scan | None = None  # for recurrent layers, whose group has no `slots` and no `attend`
    images: ImageEmbeddings | None = None  # in the first pipeline stage of a model that takes images

    def adapters_of(self, tokens: Tensor | None) -> TokenAdapters | None:
        adapters = self.adapters
        return adapters if adapters is None or tokens is None else adapters.with_slots(adapters.slots[tokens])
