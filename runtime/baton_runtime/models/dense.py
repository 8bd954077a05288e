"""The dense decoder of Llama, Qwen2 and Qwen3."""

import torch.nn.functional as F
from torch import Tensor, nn

from baton_runtime.layers.batch import Batch
from baton_runtime.layers.blocks import Attention, GatedMLP
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Linear, Placement, RMSNorm
from baton_runtime.layers.rope import rotation_table
from baton_runtime.protocol import Region


class DenseModel(nn.Module):
    def __init__(self, config: ModelConfig, at: Placement) -> None:
        super().__init__()
        hidden, vocab = config.hidden_size, config.vocab_size
        rotations = rotation_table(config.rope_parameters, config.head_dim, config.context_length, at.device)
        prefixes = [f"model.layers.{layer}" for layer in range(config.num_hidden_layers)]
        self.table = Linear({"model.embed_tokens": vocab}, hidden, at)
        self.attentions = nn.ModuleList(
            Attention(p, i, config, rotations, at) for i, p in enumerate(prefixes)
        )
        self.mlps = nn.ModuleList(GatedMLP(prefix, config, at) for prefix in prefixes)
        self.final = RMSNorm("model.norm", hidden, config.rms_norm_eps, at)
        self.head = self.table if config.tie_word_embeddings else Linear({"lm_head": vocab}, hidden, at)
        layers, heads = (0, len(prefixes)), (0, config.num_key_value_heads)
        dtype = str(at.dtype).removeprefix("torch.")
        self.regions = tuple(Region(name, layers, heads, config.head_dim, dtype) for name in "kv")

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.table.weight)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """x: [tokens, hidden] embeddings, which are overwritten. Returns the wanted hidden states."""
        last = self.attentions[-1]
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            x = attention(x, batch, batch.wanted if attention is last else None)
            if len(x):
                x = mlp(x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(hidden, norm=self.final.norm)
        return logits
