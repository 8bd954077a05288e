"""Images on the wire, and a model's resizing rules."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton_runtime.options import ConfigurationError, UnsupportedModel

Positive = Annotated[int, Meta(gt=0, lt=2**31)]
Colour = tuple[float, float, float]

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow numbers them


class GridSizing(Struct, frozen=True, tag="Grid"):
    """An image is scaled to whole cells, and to an area within these bounds."""

    min_pixels: Positive
    max_pixels: Positive


class TileSizing(Struct, frozen=True, tag="Tiles"):
    """An image is scaled to `longest_edge`. If it is `split`, square tiles come before one of the whole."""

    side: Positive
    longest_edge: Positive
    split: bool


class SquareSizing(Struct, frozen=True, tag="Square"):
    """An image is stretched to a square. A chat template writes the `opener` for it, and no more."""

    side: Positive
    opener: int  # the token before its own
    closer: int


class ImageRules(Struct, frozen=True, omit_defaults=True):
    sizing: GridSizing | TileSizing | SquareSizing
    token: int  # stands in the prompt for each cell
    cell: Positive  # the side of the square of pixels that becomes one token
    resample: Annotated[int, Meta(ge=0, le=5)]
    scale: float  # a byte's value is (byte * scale - mean) / std
    mean: Colour
    std: Colour
    bidirectional: bool = False  # an image's tokens see each other, so one step computes them all

    @property
    def largest(self) -> int:
        """The most tokens of one `Image`."""
        if not isinstance(self.sizing, GridSizing):
            return (self.sizing.side // self.cell) ** 2
        return max(self.sizing.max_pixels // self.cell**2, 1)


class Image(Struct, frozen=True):
    """What the encoder sees at once: an image, or one of its tiles. Its cells are the tokens from `start`.

    The router has decoded and scaled it, so no worker parses a client's file.
    """

    start: Annotated[int, Meta(ge=0)]
    rows: Positive
    columns: Positive
    digest: bytes  # of its shape and its pixels
    pixels: bytes  # [rows * cell, columns * cell, RGB]

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def shift(self) -> int:
        """Under M-RoPE it takes this many fewer positions than tokens."""
        return self.tokens - max(self.rows, self.columns)


def find_misfit(images: Sequence[Image], rules: ImageRules | None, limit: int) -> str | None:
    """Why a worker cannot show these to its model, or None. They must end by the position `limit`."""
    end = 0
    for image in images:
        if not rules:
            return "this model takes no images"
        if image.start < end or image.end > limit:
            return f"the image at position {image.start} overlaps another, or the prompt's last token"
        tile = image.rows == image.columns and image.tokens == rules.largest
        if len(image.pixels) != 3 * image.tokens * rules.cell**2 or (
            not isinstance(rules.sizing, GridSizing) and not tile
        ):
            return f"the image at position {image.start} is not of a size that this model takes"
        end = image.end
    return None


def read_image_rules(config: dict[str, Any]) -> ImageRules | None:
    """From a config.json with the image processor's settings as `image_processor`. None for a text model."""
    kind, stated = config.get("model_type", ""), config.get("image_processor")
    if not (read := _READERS.get(kind)):
        return None
    if kind in _ALSO_TEXT_ONLY and (not stated or "ForCausalLM" in str(config.get("architectures"))):
        return None
    if not stated:
        raise ConfigurationError("the model has no preprocessor_config.json, which says how to scale images")
    processor = {key: value for key, value in stated.items() if value is not None}
    if not processor.get("do_resize", True):
        raise UnsupportedModel("unsupported model: its image processor does not resize (do_resize)")
    try:
        rules = read(config, processor)
        rules["scale"] = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        for name, key in (("resample", "resample"), ("mean", "image_mean"), ("std", "image_std")):
            rules[name] = processor.get(key, rules[name])
        if not processor.get("do_normalize", True):
            rules |= {"mean": (0, 0, 0), "std": (1, 1, 1)}
        return msgspec.convert(rules, ImageRules)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
        raise ConfigurationError(f"the model's settings for images are not valid: {error!r}") from None


def _qwen(
    config: dict[str, Any], processor: dict[str, Any], patch: int = 14, token: int = 151655
) -> dict[str, Any]:
    """`patch` and `token` are the family's defaults."""
    vision, size = config["vision_config"], processor.get("size", {})
    least = processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels", 56 * 56)
    most = processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels", 1280 * 28 * 28)
    return {
        "sizing": {"type": "Grid", "min_pixels": least, "max_pixels": most},
        "token": config.get("image_token_id", token),
        "cell": vision.get("patch_size", patch) * vision.get("spatial_merge_size", 2),
        "resample": BICUBIC,
        "mean": CLIP_MEAN,
        "std": CLIP_STD,
    }


def _idefics(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    return {
        "sizing": {
            "type": "Tiles",
            "side": processor.get("max_image_size", {}).get("longest_edge", 364),
            "longest_edge": processor.get("size", {}).get("longest_edge", 4 * 364),
            "split": processor.get("do_image_splitting", True),
        },
        "token": config.get("image_token_id", 128257),
        "cell": config["vision_config"].get("patch_size", 32) * config.get("scale_factor", 2),
        "resample": LANCZOS,
        "mean": (0.5, 0.5, 0.5),
        "std": (0.5, 0.5, 0.5),
    }


def _gemma3(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    if processor.get("do_pan_and_scan"):
        raise UnsupportedModel("unsupported model: its image processor adds crops (do_pan_and_scan)")
    vision, tokens = config["vision_config"], config.get("mm_tokens_per_image") or 256
    side, size = vision.get("image_size") or 224, processor.get("size", {"height": 224, "width": 224})
    if (size["height"], size["width"]) != (side, side):
        raise UnsupportedModel(f"unsupported model: its image processor's size is not its image_size, {side}")
    cells = math.isqrt(tokens)
    if cells**2 != tokens or side % (cells * (vision.get("patch_size") or 16)):
        raise UnsupportedModel(
            f"unsupported model: mm_tokens_per_image {tokens} is no square of whole patches"
        )

    def token(name: str, usual: int) -> Any:
        return config.get(f"{name}_token_id") or config.get(f"{name}_token_index") or usual

    return {
        "sizing": {
            "type": "Square",
            "side": side,
            "opener": token("boi", 255999),
            "closer": token("eoi", 256000),
        },
        "token": token("image", 262144),
        "cell": side // cells,
        "resample": BILINEAR,
        "mean": (0.5, 0.5, 0.5),
        "std": (0.5, 0.5, 0.5),
        "bidirectional": True,
    }


# Fine-tunes of these are often saved without the image processor, or as the decoder alone.
_ALSO_TEXT_ONLY = ("gemma3", "qwen3_5", "qwen3_5_moe")
_READERS: dict[str, Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _qwen),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), partial(_qwen, patch=16)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), partial(_qwen, patch=16, token=248056)),
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics),
    "gemma3": _gemma3,
}
