"""The model config: a list of layer specs, and the few settings that belong to no layer."""

from typing import Any, Literal, Self

from msgspec import Struct, structs

from baton_runtime.kernels.sizes import Size
from baton_runtime.kv_cache.spec import CacheLayout, CacheSpec
from baton_runtime.layers.attention.mla import MLASpec
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.moe.layer import MoESpec
from baton_runtime.layers.norm import NormSpec
from baton_runtime.layers.recurrent.layer import RecurrentSpec
from baton_runtime.layers.rope import RopeCaches, RopeSpec
from baton_runtime.layers.spec import LayerContext, LayerSpec, MixerSpec, SoftCap
from baton_runtime.layers.vision.config import VisionConfig

Config = dict[str, Any]  # as in a config.json


class QuantizationConfig(Struct, frozen=True, kw_only=True):
    method: Literal["fp8", "awq", "blockwise_int8", "w4afp8"]
    block: tuple[Size, Size] | None = None  # the outputs and inputs that share a scale
    rounds: bool = True  # activations too
    at_start: bool = False  # the checkpoint itself is not quantized

    @property
    def fp8_group(self) -> int | None:
        """How many of a token's values share a scale, if a GPU rounds them to FP8 in groups."""
        return self.block[1] if self.block and self.rounds and self.method in ("fp8", "w4afp8") else None


class MTPNames(Struct, frozen=True, kw_only=True):
    """What a checkpoint calls its first multi-token prediction layer. `{}` is the number of other layers."""

    layer: str = "model.layers.{}"
    token_norm: str = "model.layers.{}.enorm"
    state_norm: str = "model.layers.{}.hnorm"
    fc: str = "model.layers.{}.eh_proj"
    final_norm: str = "model.layers.{}.shared_head.norm"


class FallbackAttention(Struct, frozen=True):
    """One call of attention in a forward pass of transformers' code."""

    module: str  # the name of the one that calls
    layer: int  # of `ModelConfig.layers`, whose cache it reads
    stores: bool  # or else an earlier call has stored the same keys and values
    query_scale: float  # its scale of scores, over that layer's


class FallbackConfig(Struct, frozen=True):
    """For a model that transformers' code runs. Its layer specs describe only its attention."""

    raw: Config
    version: str  # of transformers, whose releases may order a key's values differently
    calls: tuple[FallbackAttention, ...]
    is_capturable: bool  # as far as a pass without weights shows


class ModelConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    context_length: Size
    layers: tuple[LayerSpec, ...]
    mtp_layers: tuple[LayerSpec, ...] = ()  # for multi-token prediction
    mtp_names: MTPNames = MTPNames()
    norm: NormSpec
    tie_word_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each half of a layer adds
    logit_divisor: float = 1.0
    logit_soft_cap: SoftCap = 0.0
    text_prefix: str = ""  # of the decoder's tensors, where the checkpoint has others that are not used
    vision: VisionConfig | None = None
    fallback: FallbackConfig | None = None
    # A family leaves the rest to the registry and to the options.
    needs_head: bool = True
    dtype: str | None = None
    quantization: QuantizationConfig | None = None
    fp8_kv: bool = False

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @property
    def num_nextn_predict_layers(self) -> int:
        return len(self.mtp_layers)

    @property
    def mixers(self) -> list[MixerSpec]:
        """In the order of `CacheLayout.layers`, which has no entry for a layer without a mixer."""
        return [layer.mixer for layer in self.layers if layer.mixer]

    @property
    def ropes(self) -> list[RopeSpec]:
        return [mixer.rope for mixer in self.mixers if mixer.rope]

    @property
    def moe(self) -> MoESpec | None:
        """The first MoE layer's spec. A rank has one dispatcher and one tuning table, both chosen for it."""
        return next((ffn for _, ffn in self.layers + self.mtp_layers if isinstance(ffn, MoESpec)), None)

    @property
    def mla(self) -> MLASpec | None:
        return next((mixer for mixer in self.mixers if isinstance(mixer, MLASpec)), None)

    @property
    def is_hybrid(self) -> bool:
        return any(isinstance(mixer, RecurrentSpec) for mixer in self.mixers)

    @property
    def rope_switch(self) -> int:
        """The longest sequence that takes LongRoPE's short factors, if the context allows longer ones."""
        return max((rope.switch(self.context_length) for rope in self.ropes), default=0)

    def with_long_rope(self) -> Self:
        """The same model, with LongRoPE's long factors for sequences of every length."""

        def lengthened(mixer: Any) -> Any:
            rope = mixer and mixer.rope
            return structs.replace(mixer, rope=rope.with_long_factors()) if rope else mixer

        return structs.replace(
            self, layers=tuple(LayerSpec(lengthened(mixer), ffn) for mixer, ffn in self.layers)
        )

    def cache_spec(self, mixer: MixerSpec, ctx: BuildContext) -> CacheSpec:
        in_fp8 = self.fp8_kv and not isinstance(mixer, RecurrentSpec)
        dtype = "float8_e4m3fn" if in_fp8 else str(ctx.dtype).removeprefix("torch.")
        return mixer.cache_spec(ctx.groups.attn_tp, dtype)

    def cache_layout(self, ctx: BuildContext) -> CacheLayout:
        """Its groups do not depend on the context length or the parallel sizes, in which peers may differ."""
        return CacheLayout.of([self.cache_spec(mixer, ctx) for mixer in self.mixers])

    def rope_caches(self, ctx: BuildContext) -> RopeCaches:
        spare_rows = ctx.max_step_tokens if self.vision and self.vision.mrope_axes else 0
        return RopeCaches(self.context_length, self.rope_switch, spare_rows, ctx.device)

    def layer_context(self, prefix: str, rope_caches: RopeCaches, cache_index: int = 0) -> LayerContext:
        return LayerContext(
            prefix, cache_index, self.hidden_size, self.norm, self.residual_scale, rope_caches
        )
