"""The decoder that every family is: layers of attention, each followed by an MLP or a mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from baton_runtime.layers.batch import Batch
from baton_runtime.layers.blocks import Attention, GatedMLP, kv_heads_of, norm_of
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.latent import LatentAttention
from baton_runtime.layers.linear import Placement
from baton_runtime.layers.mixture import Mixture
from baton_runtime.layers.rope import rotation_table
from baton_runtime.layers.vision.tower import Tower
from baton_runtime.layers.vocabulary import Vocabulary
from baton_runtime.parallel.groups import Cut
from baton_runtime.protocol import Region
from baton_runtime.variants import ADAPTER, LONG


class Decoder(nn.Module):
    """One rank's part of the model. Only the first stage embeds, and only the last has the head.

    A model whose head is neither tied to the embeddings nor stored only embeds text: `generates` is false.
    """

    def __init__(self, config: ModelConfig, at: Placement, stores_head: bool = True) -> None:
        super().__init__()
        self._config, self._kernels = config, at.kernels
        hidden, vocab, latent, mixture = config.hidden_size, config.vocab_size, config.latent, config.mixture
        self.rotations = rotations = rotation_table(
            config.rope_parameters, config.rotary_dim, config.context_length, at.device
        )
        if switch := config.rope_switch:
            long = config.rope_parameters | {"long": True}
            rotations = torch.cat(
                [rotations[:switch], rotation_table(long, config.rotary_dim, len(rotations), at.device)]
            )
        topology, tied = at.groups.topology, config.tie_word_embeddings
        layers = Cut.of(config.num_hidden_layers, topology.stages, topology.stage)
        prefixes = {layer: f"model.layers.{layer}" for layer in range(layers.start, layers.stop)}
        first, last = layers.start == 0, layers.stop == layers.whole
        self.generates = tied or stores_head
        self.table = Vocabulary("model.embed_tokens", vocab, hidden, at) if first or (last and tied) else None
        self.vision = config.vision
        self.tower = Tower(config.vision, hidden, at) if config.vision and first else None
        self.attentions = nn.ModuleList(
            LatentAttention(p, i, config, latent, rotations, at)
            if latent
            else Attention(p, i, layers.start + i, config, rotations, at)
            for i, p in enumerate(prefixes.values())
        )
        self.mlps = nn.ModuleList(
            Mixture(p, config, mixture, at) if mixture and i in mixture.layers else GatedMLP(p, config, at)
            for i, p in prefixes.items()
        )
        self.final = norm_of("model.norm", config, at) if last else None
        self.head = None
        if last and self.generates:
            self.head = self.table if tied else Vocabulary("lm_head", vocab, hidden, at)
        heads = kv_heads_of(config, at.groups.lane)
        dtype = "float8_e4m3fn" if config.fp8_kv else str(at.dtype).removeprefix("torch.")
        widths = (
            {"latent": latent.kv_lora_rank + config.rotary_dim}
            if latent
            else dict.fromkeys("kv", config.head_dim)
        )
        self.regions = tuple(
            Region(name, layers[1:], heads[1:], width, dtype) for name, width in widths.items()
        )

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.table, "only the first stage embeds"
        x, scale = self.table.embed(tokens), self._config.embedding_scale
        return x if scale == 1 else x.mul_(scale)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """x: [tokens, hidden] embeddings or an earlier stage's states, overwritten. Returns the wanted."""
        if batch.variants is not None:
            batch = self._varied(batch, batch.variants)
        last, spread = self.attentions[-1], batch.spread
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            wanted = batch.wanted if attention is last else None
            x = attention(x, batch, wanted)
            if len(x):  # what pads `wanted` repeats a real token
                real = batch.real if wanted is None else None
                x = (
                    mlp(x, real, spread)
                    if isinstance(mlp, Mixture)
                    else mlp(x, spread, batch.adapters_of(wanted))
                )
        return x

    def _varied(self, batch: Batch, variants: Tensor) -> Batch:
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
