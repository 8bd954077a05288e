"""The vision encoder's config: its sizes, and the names of its tensors."""

from typing import Literal

from msgspec import Struct

from baton_runtime.protocol.images import ImageRules, Positive


class MergerNames(Struct, frozen=True):
    norm: str
    projection: tuple[str, ...]  # from a cell's patches to its token, with a GELU between two
    pooled_norm: str | None = None  # if the patches are averaged, and not joined: of their average


class VisionNames(Struct, frozen=True, kw_only=True):
    """Those from `norms` to `down` are inside a `layer`, where `{}` is its number."""

    patches: str
    position_embedding: str | None = None
    layer: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three, or one for all
    out: str
    up: tuple[str, ...]  # one, or a gate and a value
    down: str
    merger: MergerNames
    deepstack: tuple[MergerNames, ...] = ()


class VisionConfig(Struct, frozen=True, kw_only=True):
    rules: ImageRules
    names: VisionNames
    depth: Positive
    width: Positive
    heads: Positive
    inner: Positive  # the MLP's width
    patch: Positive  # its side in pixels
    frames: int = 0  # that a patch spans in a model that also takes video, for which an image is repeated
    activation: Literal["silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"]
    rms_norm: bool = False
    eps: float = 1e-6
    patch_bias: bool = False
    projection_bias: bool = False
    positions: Positive | None = None  # learned embeddings: a square of patches, stretched over each image
    rope_theta: float | None = None  # of 2D RoPE
    window: int = 0  # its side in cells. All but the `whole` layers attend within one.
    whole: tuple[int, ...] = ()
    # DeepStack: the output of the nth of these layers is added to that of the decoder's nth layer.
    deepstack: tuple[int, ...] = ()
    # M-RoPE: whether each of the decoder's rotary pairs follows a token's time (0), row (1) or column (2).
    mrope_axes: tuple[int, ...] = ()

    attention_scale: float = 1.0  # of the decoder's scores, where an image's tokens see each other

    @property
    def merge(self) -> int:
        """A cell's side in patches."""
        return self.rules.cell // self.patch
