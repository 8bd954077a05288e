"""Image resizing and tiling. Each step rounds as transformers' processors do."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from PIL import Image

from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.protocol.images import GridSizing, ImageRules, SquareSizing, TileSizing

ImageSize = tuple[int, int]  # width and height
LOW_DETAIL_PIXELS = 512 * 512
MAX_TILED_EDGE = 4096
FENCE, WHOLE = "<fake_token_around_image>", "<global-img>"


class ImageLayout(NamedTuple):
    """The image is scaled to each of `sizes` in turn, cut into `tiles`, and then scaled to `whole`."""

    sizes: list[ImageSize]
    tiles: ImageSize
    whole: ImageSize

    def tokens(self, cell: int) -> int:
        return (self.tiles[0] * self.tiles[1] + 1) * (self.whole[0] // cell) * (self.whole[1] // cell)


def lay_out(size: ImageSize, rules: ImageRules, low_detail: bool) -> ImageLayout:
    if isinstance(sizing := rules.sizing, GridSizing):
        return ImageLayout([], (0, 0), _in_cells(size, sizing, rules.cell, low_detail))
    side = sizing.side
    if isinstance(sizing, SquareSizing):
        return ImageLayout([], (0, 0), (side, side))
    long, short = _with_edge(size, sizing.longest_edge)
    short = max(short + short % 2, 1)
    scaled = _oriented_like(size, long, short)
    if max(scaled) > MAX_TILED_EDGE:
        scaled = _oriented_like(scaled, *_with_edge(scaled, MAX_TILED_EDGE))
    if low_detail or not sizing.split:
        return ImageLayout([scaled], (0, 0), (side, side))
    long, short = _with_edge(scaled, -(-max(scaled) // side) * side)
    across, down = _oriented_like(scaled, long // side, max(-(-short // side), 1))
    tiles = (across, down) if across * down > 1 else (0, 0)
    return ImageLayout([scaled, (across * side, down * side)], tiles, (side, side))


def cut(image: Image.Image, layout: ImageLayout, rules: ImageRules) -> Iterator[Image.Image]:
    """What the encoder sees, in the prompt's order. It has no use for what is left of whole cells.

    It closes `image`, to free its pixels.
    """
    for size in layout.sizes:
        image = _resized(image, size, rules)
    (across, down), (width, height) = layout.tiles, layout.whole
    used_width, used_height = width - width % rules.cell, height - height % rules.cell
    for top in range(0, down * height, height):
        for left in range(0, across * width, width):
            yield image.crop((left, top, left + used_width, top + used_height))
    yield _resized(image, layout.whole, rules).crop((0, 0, used_width, used_height))


def peak_bytes(size: ImageSize, layout: ImageLayout) -> int:
    """The most memory that `cut` needs. Pillow scales the rows first, and keeps a pixel in 4 bytes."""
    steps = pairwise([size, *layout.sizes, layout.whole, layout.whole])
    return max(4 * (old[0] * old[1] + new[0] * old[1] + new[0] * new[1]) for old, new in steps)


def _resized(image: Image.Image, size: ImageSize, rules: ImageRules) -> Image.Image:
    stop_if_abandoned()
    with closing(image):
        return image.resize(size, rules.resample)


def placeholder_of(rules: ImageRules) -> int:
    """The token that a chat template writes for an image."""
    return rules.sizing.opener if isinstance(rules.sizing, SquareSizing) else rules.token


def spell(layout: ImageLayout, rules: ImageRules, text_of: Callable[[int], str]) -> str:
    """The image's text in a prompt, with the model's image token once for each piece that `cut` gives."""
    placeholder, sizing = text_of(rules.token), rules.sizing
    if isinstance(sizing, SquareSizing):
        return f"\n\n{text_of(sizing.opener)}{placeholder}{text_of(sizing.closer)}\n\n"
    if not isinstance(sizing, TileSizing):
        return placeholder
    across, down = layout.tiles
    rows = [
        "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{placeholder}" for column in range(across)) + "\n"
        for row in range(down)
    ]
    return "".join(rows) + "\n" * bool(rows) + f"{FENCE}{WHOLE}{placeholder}{FENCE}"


def _in_cells(size: ImageSize, grid: GridSizing, cell: int, low_detail: bool) -> ImageSize:
    most = min(grid.max_pixels, max(LOW_DETAIL_PIXELS, grid.min_pixels)) if low_detail else grid.max_pixels
    cells, area = [round(side / cell) for side in size], size[0] * size[1]
    if cells[0] * cells[1] * cell**2 > most:
        cells = [max(math.floor(side / math.sqrt(area / most) / cell), 1) for side in size]
    elif cells[0] * cells[1] * cell**2 < grid.min_pixels:
        cells = [math.ceil(side * math.sqrt(grid.min_pixels / area) / cell) for side in size]
    return cells[0] * cell, cells[1] * cell


def _with_edge(size: ImageSize, long: int) -> tuple[int, int]:
    """The long and the short side, in the same proportion."""
    aspect = size[0] / size[1]
    return long, int(long / aspect if aspect >= 1 else long * aspect)


def _oriented_like(size: ImageSize, long: int, short: int) -> ImageSize:
    return (long, short) if size[0] >= size[1] else (short, long)
