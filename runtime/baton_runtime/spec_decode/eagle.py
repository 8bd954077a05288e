"""Drafting heads: one layer that guesses the next token from a token and the model's state before it.

A head's KV at a position is made from that position's token and the state of the one before, so a page
depends only on the tokens up to its end. Position 0 has no state before it, and no query sees it.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import cast

import torch
from msgspec import structs
from torch import Tensor, nn

from baton_runtime.layers.blocks import Attention, GatedMLP
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.embedding import VocabEmbedding
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import BuildContext, Linear, RMSNorm
from baton_runtime.layers.mla import MLAAttention
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.rope import rotation_table
from baton_runtime.models.decoder import Decoder
from baton_runtime.parallel.dp_gather import NO_DP
from baton_runtime.protocol.messages import KVRegion
from baton_runtime.spec_decode.eagle_config import Eagle3Config


class EagleModel(nn.Module, ABC):
    """`model` is an argument and no member, so that its weights are not taken for the head's."""

    regions: tuple[KVRegion, ...]

    def states(self, model: Decoder, hidden: Tensor) -> Tensor:
        """What the head takes of the model's latest pass, whose result is `hidden` [tokens, hidden]."""
        return model.normed(hidden)

    @abstractmethod
    def forward(self, model: Decoder, tokens: Tensor, states: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns its guess of the next states. If the batch wants no token, it only stores KV."""

    def logits(self, model: Decoder, states: Tensor) -> Tensor:
        assert model.head
        logits: Tensor = model.head(states, None)
        return logits


class NextN(EagleModel):
    """The first multi-token prediction layer of DeepSeek-V3 and GLM-4-MoE, divided as the others are.

    Its copies of the embeddings and of the output head are the model's own, and are not loaded.
    """

    def __init__(self, config: ModelConfig, regions: tuple[KVRegion, ...], at: BuildContext) -> None:
        super().__init__()
        assert config.moe
        number, hidden, self._kernels = config.num_hidden_layers, config.hidden_size, at.kernels
        prefix, rotations = f"model.layers.{number}", _rotations(config, at)
        self.token_norm, self.state_norm, self.final = (
            RMSNorm(f"{prefix}.{name}", hidden, config.rms_norm_eps, at)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.join = Linear({f"{prefix}.eh_proj": hidden}, 2 * hidden, at, quantized=False)
        self.attention = (
            MLAAttention(prefix, 0, config, config.mla, rotations, at)
            if config.mla
            else Attention(prefix, 0, number, config, rotations, at)
        )
        self.mlp = MoE(prefix, config, config.moe, at)
        self.regions = tuple(structs.replace(region, layers=(0, 1)) for region in regions if not region.group)

    def forward(self, model: Decoder, tokens: Tensor, states: Tensor, batch: ForwardBatch) -> Tensor:
        norm = self._kernels.rms_norm
        both = norm(model.embed(tokens), self.token_norm.norm), norm(states, self.state_norm.norm)
        x: Tensor = self.attention(self.join(torch.cat(both, 1)), batch, batch.logits_indices)
        return norm(self.mlp(x, batch.num_actual_tokens, batch.dp_gather), self.final.norm) if len(x) else x


class _Layer(nn.Module):
    """A Llama or Qwen3 layer whose attention reads something other than its normed residual."""

    def __init__(
        self, prefix: str, inputs: int, config: ModelConfig, names: Collection[str], at: BuildContext
    ):
        super().__init__()
        self._kernels, self._rotations = at.kernels, _rotations(config, at)
        name, width, kv_heads = f"{prefix}.self_attn", config.head_dim, config.num_key_value_heads
        q, kv = config.num_attention_heads * width, kv_heads * width
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(parts, inputs, at, f"{name}.q_proj.bias" in names)
        self.out = Linear({f"{name}.o_proj": config.hidden_size}, q, at, f"{name}.o_proj.bias" in names)
        self.mlp, self._head_norms = GatedMLP(prefix, config, at), None
        if config.qk_norm:
            self.q, self.k = (RMSNorm(f"{name}.{of}_norm", width, config.rms_norm_eps, at) for of in "qk")
            self._head_norms = self.q.norm, self.k.norm
        dtype = str(at.dtype).removeprefix("torch.")
        self.regions = tuple(KVRegion(name, (0, 1), (0, kv_heads), width, dtype) for name in "kv")

    def forward(self, inputs: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        ((_, (keys, values)),) = batch.cache
        q = self._kernels.rotate_and_store(
            self.qkv(inputs), self._head_norms, self._rotations, batch.positions, batch.slots[0], keys, values
        )
        if batch.logits_indices is not None:
            return residual[:0]
        out: Tensor = self.mlp(self.out(batch.attend[0](q, keys, values).flatten(1)).add_(residual), NO_DP)
        return out


class Eagle(EagleModel):
    """EAGLE and EAGLE-2, which share the model's embeddings and output head. Every rank has all of it."""

    def __init__(self, config: ModelConfig, names: Collection[str], at: BuildContext) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.join = Linear({"fc": hidden}, 2 * hidden, at, "fc.bias" in names)
        self.layer = _Layer("layers.0", hidden, config, names, at)
        self.regions = self.layer.regions

    def forward(self, model: Decoder, tokens: Tensor, states: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.join(torch.cat([model.embed(tokens), states], 1))
        out: Tensor = self.layer(x, x, batch)
        return out


class Eagle3(EagleModel):
    """It reads what enters a few of the model's layers, and may have a smaller vocabulary of its own."""

    def __init__(
        self,
        config: ModelConfig,
        own: Eagle3Config,
        target: ModelConfig,
        names: Collection[str],
        at: BuildContext,
    ) -> None:
        super().__init__()
        self._own, self._kernels, self._tokens = own, at.kernels, target.vocab_size
        hidden, eps, read = config.hidden_size, config.rms_norm_eps, len(own.taps) * target.hidden_size
        prefix = "layers.0" if "layers.0.hidden_norm.weight" in names else "midlayer"
        self.token_norm, self.state_norm, self.final = (
            RMSNorm(name, hidden, eps, at)
            for name in (f"{prefix}.input_layernorm", f"{prefix}.hidden_norm", "norm")
        )
        self.tap_norms = nn.ModuleList(
            RMSNorm(f"fc_norm.{tap}", target.hidden_size, eps, at)
            for tap in range(len(own.taps))
            if own.fc_norm
        )
        self.join_norm = RMSNorm("input_norm", read, eps, at) if own.norm_before_fc else None
        self.join = Linear({"fc": hidden}, read, at)
        self.layer = _Layer(prefix, 2 * hidden, config, names, at)
        embeds = "embed_tokens.weight" in names or hidden != target.hidden_size
        self.table = VocabEmbedding("embed_tokens", config.vocab_size, hidden, at) if embeds else None
        self.head = VocabEmbedding("lm_head", own.draft_vocab_size, hidden, at)
        self.token_ids = torch.arange(
            own.draft_vocab_size, device=at.device
        )  # the model's, of each of its own
        self.regions = self.layer.regions
        self._tapped: list[Tensor] = []

    def tap(self, model: Decoder) -> None:
        for layer in self._own.taps:
            model.attentions[layer].register_forward_pre_hook(
                lambda _, given: self._tapped.append(given[0].clone())
            )

    def states(self, model: Decoder, hidden: Tensor) -> Tensor:
        tapped, self._tapped = self._tapped, []
        for tap, own in enumerate(self.tap_norms):
            tapped[tap] = self._kernels.rms_norm(tapped[tap], cast(RMSNorm, own).norm)
        states: Tensor = self.join(torch.cat(tapped, 1), self.join_norm.norm if self.join_norm else None)
        return states

    def forward(self, model: Decoder, tokens: Tensor, states: Tensor, batch: ForwardBatch) -> Tensor:
        norm, embedded = self._kernels.rms_norm, (self.table or model).embed(tokens)
        both = norm(embedded, self.token_norm.norm), norm(states, self.state_norm.norm)
        out: Tensor = self.layer(
            torch.cat(both, 1), both[1] if self._own.norm_before_residual else states, batch
        )
        return norm(out, self.final.norm) if self._own.norm_output and len(out) else out

    def logits(self, model: Decoder, states: Tensor) -> Tensor:
        """By the model's token ids, because the noise of sampling goes by those."""
        own: Tensor = self.head(states, None if self._own.norm_output else self.final.norm)
        return own.new_full((len(own), self._tokens), -torch.inf).index_copy_(1, self.token_ids, own)


def _rotations(config: ModelConfig, at: BuildContext) -> Tensor:
    return rotation_table(config.rope_parameters, config.rotary_dim, config.context_length, at.device)
