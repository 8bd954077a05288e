"""The `Model` that runs transformers' code."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.rope import MRopeRows
from baton_runtime.layers.vision.config import VisionConfig
from baton_runtime.loader.finiteness import all_finite
from baton_runtime.models.fallback import attention, sharding, weights
from baton_runtime.models.fallback.fusion import fuse
from baton_runtime.models.fallback.skeleton import (
    SplitModel,
    drop_encoders,
    on_meta_device,
    refusing_errors,
    use_attention,
    used_modules,
)
from baton_runtime.models.interface import ModelOutput
from baton_runtime.options import NonFiniteModel
from baton_runtime.parallel.groups import Shard

log = logging.getLogger(__name__)


class FallbackModel(nn.Module):
    """It takes only text, and is one pipeline stage. It has no weights until `load`."""

    generates = True
    vision: VisionConfig | None = None
    mrope: MRopeRows | None = None
    vision_encoder = lm_head = None
    moe_layers: Sequence[MoE] = ()

    def __init__(self, config: ModelConfig, ctx: BuildContext) -> None:
        super().__init__()
        assert config.fallback
        self._config, self._ctx, self.fallback = config, ctx, config.fallback
        self.hidden_size, self.dtype = config.hidden_size, ctx.dtype
        self.stage_layers, self.cache_layers = Shard.of(len(config.layers)), range(len(config.layers))
        self.cache_layout, self.rope_caches = config.cache_layout(ctx), config.rope_caches(ctx)
        self._attention = attention.PagedAttention(config, self.rope_caches.get(None), ctx)
        drop_encoders(sized := on_meta_device(self.fallback.raw, ctx.dtype))
        self._shard(sized)
        self.weight_bytes = sum(tensor.nbytes for tensor in weights.tensors_of(used_modules(sized)))
        self.active_layer_bytes = self.weight_bytes // len(self.fallback.calls)

    @torch.no_grad()
    def load(self, sources: Mapping[str, Tensor], trial: Tensor) -> Tensor:
        """trial: int64 [sequences, tokens]. Returns their logits, from the model as transformers runs it."""
        ctx, raw = self._ctx, self.fallback.raw
        model = weights.load_on_host(raw, sources, ctx.dtype)
        with refusing_errors(raw, "its own forward pass"), weights.layer_by_layer(model, ctx.device):
            expected: Tensor = model(input_ids=trial.to(ctx.device), use_cache=False).logits
        partial_sums = self._shard(model)
        weights.copy_to(weights.tensors_of(used_modules(model)), ctx.device)
        for name, weight in model.named_parameters():
            if not (weight.is_meta or all_finite([weight])):
                raise NonFiniteModel(
                    f"non-finite weights: NaN or infinity in {name}. "
                    "The checkpoint is damaged, or its values are too large for --dtype"
                )
        with refusing_errors(raw, "a trial of its norms and MLPs"):
            log.info("%d norms and MLPs run as fused kernels", fuse(used_modules(model), ctx))
        sharding.sum_outputs(partial_sums, ctx.groups.tp)
        use_attention(model, attention.NAME)
        self._split = SplitModel(model)
        return expected

    def _shard(self, model: Any) -> list[nn.Module]:
        specs = {
            model.get_submodule(call.module): spec
            for call in self.fallback.calls
            if isinstance(spec := self._config.mixers[call.layer], AttentionSpec)
        }
        return sharding.shard(model, specs, self._ctx.groups.tp)

    def embed(self, tokens: Tensor) -> Tensor:
        """The ids themselves: some families scale their embeddings, or have more for each layer."""
        return tokens

    def forward(self, x: Tensor, batch: ForwardBatch, aux_layers: Collection[int] = ()) -> ModelOutput:
        # Draft tokens may lie beyond the context, and so beyond a table of learned positions.
        positions = batch.positions.long().clamp(max=self._config.context_length - 1)
        with self._attention.during(batch):
            hidden = self._split.decode(x.long(), positions).to(self.dtype)
        return ModelOutput(hidden if batch.logits_indices is None else hidden[batch.logits_indices])

    def final_norm(self, hidden: Tensor) -> Tensor:
        """transformers' decoder has applied it."""
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._split.logits(hidden).to(self.dtype).contiguous()
