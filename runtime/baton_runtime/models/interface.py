"""The `Model` protocol: all that the model runner and the drafters know of a model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from baton_runtime.kv_cache.spec import CacheLayout
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.rope import MRopeRows, RopeCaches
from baton_runtime.layers.vision.config import VisionConfig
from baton_runtime.parallel.groups import Shard
from baton_runtime.protocol.images import Image


class ModelOutput(NamedTuple):
    hidden: Tensor  # [tokens, hidden], before the final norm: of the batch's `logits_indices`, or of all
    aux: Sequence[Tensor] = ()  # [tokens, hidden] each: what entered the `aux_layers`, in the layers' order


class Model(Protocol):
    """One rank's part of a model. It is complete once the loader has filled its weights."""

    hidden_size: int
    dtype: torch.dtype
    generates: bool  # false for a checkpoint without an LM head, which only embeds text
    stage_layers: Shard  # this pipeline stage's, of all the decoder's layers
    cache_layout: CacheLayout  # of the whole model
    cache_layers: range  # this pipeline stage's entries of `cache_layout.layers`
    vision: VisionConfig | None
    rope_caches: RopeCaches  # which its MTP layer shares
    mrope: MRopeRows | None

    @property
    def vision_encoder(self) -> Callable[[Sequence[Image]], Sequence[Tensor]] | None:
        """As `VisionEncoder.forward`. Only the first pipeline stage has it."""

    @property
    def lm_head(self) -> Callable[[Tensor], Tensor] | None:
        """The bare matmul, without the final norm or a soft cap, for the draft models that share it."""

    @property
    def moe_layers(self) -> Sequence[MoE]: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def active_layer_bytes(self) -> int:
        """The bytes of the weights that one text token reads, divided by the stage's layers."""

    def embed(self, tokens: Tensor) -> Tensor:
        """On the first pipeline stage only. What the fallback returns is only for its own `__call__`."""

    def __call__(self, x: Tensor, batch: ForwardBatch, aux_layers: Collection[int] = ()) -> ModelOutput:
        """x: [tokens, hidden], embeddings or the previous stage's hidden states. It may be overwritten."""

    def final_norm(self, hidden: Tensor) -> Tensor:
        """On the last pipeline stage only."""

    def logits(self, hidden: Tensor) -> Tensor:
        """On the last pipeline stage only. It applies the final norm first."""

    def modules(self) -> Iterator[nn.Module]:
        """For the loader and the kernel checks, which find their modules by type."""
