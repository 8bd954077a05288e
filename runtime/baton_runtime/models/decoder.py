"""The decoder that every family is: layers of attention, each followed by an MLP or a mixture of experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from baton_runtime.layers.batch import Batch
from baton_runtime.layers.blocks import Attention, GatedMLP
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.latent import LatentAttention
from baton_runtime.layers.linear import Linear, Placement, RMSNorm
from baton_runtime.layers.mixture import Mixture
from baton_runtime.layers.rope import rotation_table
from baton_runtime.protocol import Region


class Decoder(nn.Module):
    """`head` is None if it is neither tied to the embeddings nor stored: such a model only embeds text."""

    def __init__(self, config: ModelConfig, at: Placement, stores_head: bool = True) -> None:
        super().__init__()
        self._config, self._kernels = config, at.kernels
        hidden, vocab, latent, mixture = config.hidden_size, config.vocab_size, config.latent, config.mixture
        rotations = rotation_table(
            config.rope_parameters, config.rotary_dim, config.context_length, at.device
        )
        prefixes = [f"model.layers.{layer}" for layer in range(config.num_hidden_layers)]
        self.table = Linear({"model.embed_tokens": vocab}, hidden, at)
        self.attentions = nn.ModuleList(
            LatentAttention(p, i, config, latent, rotations, at)
            if latent
            else Attention(p, i, config, rotations, at)
            for i, p in enumerate(prefixes)
        )
        self.mlps = nn.ModuleList(
            Mixture(p, config, mixture, at) if mixture and i in mixture.layers else GatedMLP(p, config, at)
            for i, p in enumerate(prefixes)
        )
        self.final = RMSNorm("model.norm", hidden, config.rms_norm_eps, at)
        self.head = self.table if config.tie_word_embeddings else None
        if stores_head and not self.head:
            self.head = Linear({"lm_head": vocab}, hidden, at)
        layers, heads = (0, len(prefixes)), (0, config.num_key_value_heads)
        dtype = str(at.dtype).removeprefix("torch.")
        widths = (
            {"latent": latent.kv_lora_rank + config.rotary_dim}
            if latent
            else dict.fromkeys("kv", config.head_dim)
        )
        self.regions = tuple(Region(name, layers, heads, width, dtype) for name, width in widths.items())

    def embed(self, tokens: Tensor) -> Tensor:
        x, scale = F.embedding(tokens, self.table.weight), self._config.embedding_scale
        return x if scale == 1 else x.mul_(scale)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """x: [tokens, hidden] embeddings, which are overwritten. Returns the wanted hidden states."""
        last = self.attentions[-1]
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            wanted = batch.wanted if attention is last else None
            x = attention(x, batch, wanted)
            if len(x):  # what pads `wanted` repeats a real token
                x = mlp(x, batch.real if wanted is None else None) if isinstance(mlp, Mixture) else mlp(x)
        return x

    def normed(self, hidden: Tensor) -> Tensor:
        return self._kernels.rms_norm(hidden, self.final.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head, "a model without a head has no logits"
        logits: Tensor = self.head(hidden, norm=self.final.norm)
        return logits if self._config.logit_divisor == 1 else logits.div_(self._config.logit_divisor)
