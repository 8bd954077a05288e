"""A model's shape, under the names of its config.json."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Size = Annotated[int, Meta(gt=0)]


class ModelConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None
    rope_parameters: dict[str, Any]
    context_length: Size
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
