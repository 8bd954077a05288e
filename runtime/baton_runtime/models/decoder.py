"""The decoder: the `Model` that is built from a family's layer specs."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor, nn

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.embedding import VocabEmbedding
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.norm import RMSNorm
from baton_runtime.layers.rope import MRopeRows
from baton_runtime.layers.spec import DecoderLayer
from baton_runtime.layers.vision.encoder import VisionEncoder
from baton_runtime.layers.weight_shards import weight_bytes
from baton_runtime.models.interface import ModelOutput
from baton_runtime.parallel.groups import Shard
from baton_runtime.protocol.variants import LONG


class Decoder(nn.Module):
    """One rank's part of the model. Only the first pipeline stage embeds, and only the last has the LM head.

    A model whose LM head is neither tied to the embeddings nor stored only embeds text.
    """

    def __init__(self, config: ModelConfig, ctx: BuildContext, stores_head: bool = True) -> None:
        super().__init__()
        self._config, self._kernels, self._rope_switch = config, ctx.kernels, config.rope_switch
        self.hidden_size, self.dtype, self.vision = config.hidden_size, ctx.dtype, config.vision
        hidden, vocab, tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        topology, rope_caches = ctx.groups.topology, config.rope_caches(ctx)
        stage = Shard.of(config.num_hidden_layers, topology.pp_size, topology.pp_rank)
        first, last = stage.start == 0, stage.stop == stage.whole
        self.generates, self.stage_layers = tied or stores_head, stage

        self.embed_tokens = None
        if first or (last and tied):
            self.embed_tokens = VocabEmbedding("model.embed_tokens", vocab, hidden, ctx, last and tied)
        self.vision_encoder = VisionEncoder(config.vision, hidden, ctx) if config.vision and first else None
        self.rope_caches, self.mrope = rope_caches, None
        if config.vision and config.vision.mrope_axes:
            cos_sin = rope_caches.get(config.ropes[0])
            self.mrope = MRopeRows(cos_sin, rope_caches.first_spare, config.vision.mrope_axes)

        self.decoder_layers, cached = nn.ModuleList(), 0
        for number, spec in enumerate(config.layers[stage.span], stage.start):
            layer = config.layer_context(f"model.layers.{number}", rope_caches, cached)
            self.decoder_layers.append(DecoderLayer(spec, layer, ctx))
            cached += spec.mixer is not None
        earlier = sum(spec.mixer is not None for spec in config.layers[: stage.start])
        self.cache_layout, self.cache_layers = config.cache_layout(ctx), range(earlier, earlier + cached)

        self.norm = RMSNorm("model.norm", hidden, config.norm, ctx) if last else None
        self.lm_head = None
        if last and self.generates:
            self.lm_head = self.embed_tokens if tied else VocabEmbedding("lm_head", vocab, hidden, ctx, True)

    @property
    def moe_layers(self) -> list[MoE]:
        return [module for module in self.modules() if isinstance(module, MoE)]

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self)

    @property
    def active_layer_bytes(self) -> int:
        idle = sum(moe.idle_bytes for moe in self.moe_layers)
        idle += weight_bytes(self.vision_encoder) if self.vision_encoder else 0
        return (weight_bytes(self) - idle) // len(self.decoder_layers)

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.embed_tokens, "only the first stage embeds"
        x, scale = self.embed_tokens.embed(tokens), self._config.embedding_scale
        return x if scale == 1 else x.mul_(scale)

    def forward(self, x: Tensor, batch: ForwardBatch, aux_layers: Collection[int] = ()) -> ModelOutput:
        if batch.variants is not None and self._rope_switch:  # a long sequence has LongRoPE's later rows
            batch = replace(batch, positions=batch.positions + batch.variants // LONG * self._rope_switch)
        aux, last = [], self.stage_layers.stop - 1
        deepstack = batch.images.deepstack.unbind() if batch.images else ()
        for number, layer in enumerate(self.decoder_layers, self.stage_layers.start):
            if number in aux_layers:
                aux.append(x.clone())
            indices = batch.logits_indices if number == last else None
            x = layer(x, batch, indices)
            if number < len(deepstack):
                x.add_(deepstack[number] if indices is None else deepstack[number][indices])
        return ModelOutput(x, aux)

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self.norm, "only the last stage has the final norm"
        return self._kernels.rms_norm(hidden, self.norm.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head and self.norm, "a rank without an LM head has no logits"
        logits: Tensor = self.lm_head(hidden, self.norm.norm)
        if cap := self._config.logit_soft_cap:
            return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)
        return logits if self._config.logit_divisor == 1 else logits.div_(self._config.logit_divisor)
