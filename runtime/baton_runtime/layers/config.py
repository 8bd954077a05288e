"""A model's shape, under the names of its config.json where the families agree on them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_runtime.kernels.moe.reference import Size, TopKConfig
from baton_runtime.kv_cache.spec import CacheKind, ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.layers.vision.config import VisionConfig

Config = dict[str, Any]  # as in a config.json
Count = Annotated[int, Meta(ge=0)]


class LayerNames(Struct, frozen=True, kw_only=True):
    """What a checkpoint calls the parts of a layer. Without a name, it has no such tensor."""

    mlp: str = "mlp"
    mlp_norm: str = "post_attention_layernorm"
    attention_result_norm: str | None = None  # of what a half adds to the residual
    mlp_result_norm: str | None = None
    qkv: str | None = None  # one matrix for the three
    gate_up: str | None = None


class ExpertNames(Struct, frozen=True, kw_only=True):
    """Where a checkpoint keeps a sparse layer's matrices. `{}` is an expert's number."""

    block: str = "mlp"
    router: str = "gate"
    up: tuple[str, str] = ("experts.{}.gate_proj", "experts.{}.up_proj")  # the gate and the value
    down: str = "experts.{}.down_proj"
    shared: str = "shared_experts"
    inputs_first: bool = False  # a tensor with all the experts is [experts, inputs, outputs]


class MoEConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the others have a dense MLP
    rule: TopKConfig
    width: Size  # inside one expert
    shared_width: Count = 0
    shared_gate: bool = False
    weighs_inputs: bool = False  # a routing weight multiplies what enters the expert, not what leaves it
    names: ExpertNames = ExpertNames()


class MLAConfig(Struct, frozen=True, kw_only=True):
    """A head's query and key are `qk_nope_head_dim` plain values, and then the model's `rotary_dim`."""

    q_lora_rank: Count = 0
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True


class WindowConfig(Struct, frozen=True, kw_only=True):
    """In `layers`, a query sees the last `size` keys or, if `chunked`, those in its own run of `size`."""

    layers: tuple[int, ...]
    size: Size
    chunked: bool = False


class NoPEConfig(Struct, frozen=True, kw_only=True):
    """Layers without RoPE or head norms. Their queries gain `growth` * log(1 + `period`s passed)."""

    layers: tuple[int, ...]
    growth: float
    period: Size


class Quantization(Struct, frozen=True, kw_only=True):
    method: Literal["fp8", "awq", "blockwise_int8", "w4afp8"]
    block: tuple[Size, Size] | None = None  # the outputs and inputs that share a scale
    rounds: bool = True  # activations too
    at_start: bool = False  # the checkpoint itself is not quantized

    @property
    def fp8_group(self) -> int | None:
        """How many of a token's values share a scale, if a GPU rounds them to FP8 in groups."""
        return self.block[1] if self.block and self.rounds and self.method in ("fp8", "w4afp8") else None


class ModelConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rotary_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None
    rope_parameters: dict[str, Any]
    context_length: Size
    num_nextn_predict_layers: Count = 0  # drafting layers, which follow the model's own in the checkpoint
    needs_head: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_weights: bool = True
    norm_offset: float = 0.0  # added to the weights of norms
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    rope_interleaved: bool = False  # or else value i is paired with i + rotary_dim / 2
    score_cap: Annotated[float, Meta(ge=0)] = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    logit_cap: Annotated[float, Meta(ge=0)] = 0.0
    window: WindowConfig | None = None
    nope: NoPEConfig | None = None
    text_prefix: str = ""  # of the decoder's tensors, where the checkpoint has others that are not used
    layer_names: LayerNames = LayerNames()
    score_scale: float | None = None  # None is head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each half of a layer adds
    logit_divisor: float = 1.0
    moe: MoEConfig | None = None
    mla: MLAConfig | None = None
    vision: VisionConfig | None = None
    quantization: Quantization | None = None
    fp8_kv: bool = False

    @property
    def rope_switch(self) -> int:
        """The longest sequence that turns by LongRoPE's short factors, if the context allows longer ones."""
        longest: int = self.rope_parameters["original_max_position_embeddings"]
        both = self.rope_parameters["rope_type"] == "longrope" and not self.rope_parameters.get("long")
        return longest if both and longest < self.context_length else 0

    def cache_kind(self, layer: int) -> CacheKind:
        if not self.window or layer not in self.window.layers:
            return FullAttention()
        return (ChunkedAttention if self.window.chunked else SlidingWindow)(self.window.size)

    @property
    def windowed_layers(self) -> tuple[int, ...]:
        """A window that holds the whole context is none."""
        return self.window.layers if self.window and self.window.size < self.context_length else ()
