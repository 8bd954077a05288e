"""The decoder that every family is: layers of attention, each followed by an MLP or a mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from baton_runtime.kv_cache.spec import CacheLayout, CacheSpec, CacheTensor
from baton_runtime.layers.blocks import Attention, GatedMLP, kv_heads_of, norm_of
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.embedding import VocabEmbedding
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import BuildContext
from baton_runtime.layers.mla import MLAAttention
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.rope import rotation_table
from baton_runtime.layers.vision.tower import VisionTower
from baton_runtime.parallel.groups import Shard
from baton_runtime.protocol.variants import ADAPTER, LONG


def cache_layout_of(config: ModelConfig, at: BuildContext) -> CacheLayout:
    """It does not depend on the context length, in which two workers that exchange KV may differ."""
    heads, mla = kv_heads_of(config, at.groups.attn_tp)[1:], config.mla
    dtype = "float8_e4m3fn" if config.fp8_kv else str(at.dtype).removeprefix("torch.")
    widths = {"latent": mla.kv_lora_rank + config.rotary_dim} if mla else dict.fromkeys("kv", config.head_dim)
    tensors = tuple(CacheTensor(name, heads, width, dtype) for name, width in widths.items())
    return CacheLayout.of([CacheSpec(config.cache_kind(n), tensors) for n in range(config.num_hidden_layers)])


class Decoder(nn.Module):
    """One rank's part of the model. Only the first stage embeds, and only the last has the head.

    A model whose head is neither tied to the embeddings nor stored only embeds text: `generates` is false.
    """

    def __init__(self, config: ModelConfig, at: BuildContext, stores_head: bool = True) -> None:
        super().__init__()
        self._config, self._kernels = config, at.kernels
        hidden, vocab, latent, moe = config.hidden_size, config.vocab_size, config.mla, config.moe
        self.rotations = rotations = rotation_table(
            config.rope_parameters, config.rotary_dim, config.context_length, at.device
        )
        if switch := config.rope_switch:
            long = config.rope_parameters | {"long": True}
            rotations = torch.cat(
                [rotations[:switch], rotation_table(long, config.rotary_dim, len(rotations), at.device)]
            )
        topology, tied = at.groups.topology, config.tie_word_embeddings
        layers = Shard.of(config.num_hidden_layers, topology.pp_size, topology.pp_rank)
        prefixes = {layer: f"model.layers.{layer}" for layer in range(layers.start, layers.stop)}
        first, last = layers.start == 0, layers.stop == layers.whole
        self.generates = tied or stores_head
        self.table = (
            VocabEmbedding("model.embed_tokens", vocab, hidden, at) if first or (last and tied) else None
        )
        self.vision = config.vision
        self.tower = VisionTower(config.vision, hidden, at) if config.vision and first else None
        self.attentions = nn.ModuleList(
            MLAAttention(p, i, config, latent, rotations, at)
            if latent
            else Attention(p, i, layers.start + i, config, rotations, at)
            for i, p in enumerate(prefixes.values())
        )
        self.mlps = nn.ModuleList(
            MoE(p, config, moe, at) if moe and i in moe.layers else GatedMLP(p, config, at)
            for i, p in prefixes.items()
        )
        self.final = norm_of("model.norm", config, at) if last else None
        self.head = None
        if last and self.generates:
            self.head = self.table if tied else VocabEmbedding("lm_head", vocab, hidden, at)
        self.cache_layout, self.layers = cache_layout_of(config, at), range(layers.start, layers.stop)
        self.regions = self.cache_layout.regions(self.layers)

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.table, "only the first stage embeds"
        x, scale = self.table.embed(tokens), self._config.embedding_scale
        return x if scale == 1 else x.mul_(scale)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """x: [tokens, hidden] embeddings or an earlier stage's states, overwritten. Returns the wanted."""
        if batch.variants is not None:
            batch = self._varied(batch, batch.variants)
        last, dp_gather = self.attentions[-1], batch.dp_gather
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            wanted = batch.logits_indices if attention is last else None
            x = attention(x, batch, wanted)
            if len(x):  # what pads `wanted` repeats a real token
                real = batch.num_actual_tokens if wanted is None else None
                x = (
                    mlp(x, real, dp_gather)
                    if isinstance(mlp, MoE)
                    else mlp(x, dp_gather, batch.adapters_of(wanted))
                )
        return x

    def _varied(self, batch: ForwardBatch, variants: Tensor) -> ForwardBatch:
        """The rotations of long sequences follow those of short ones in one table."""
        if switch := self._config.rope_switch:
            return replace(
                batch, positions=batch.positions + variants // LONG * switch, adapters=variants & ADAPTER
            )
        return replace(batch, adapters=variants)

    def normed(self, hidden: Tensor) -> Tensor:
        assert self.final, "only the last stage has the final norm"
        return self._kernels.rms_norm(hidden, self.final.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head and self.final, "a rank without a head has no logits"
        logits: Tensor = self.head(hidden, self.final.norm)
        if cap := self._config.logit_cap:
            return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)
        return logits if self._config.logit_divisor == 1 else logits.div_(self._config.logit_divisor)
