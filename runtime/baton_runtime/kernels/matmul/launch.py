"""The launch of a matmul: which kernel takes it, and with which tile."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.launching import is_hopper, launch_options, processors
from baton_runtime.kernels.matmul import hopper, portable
from baton_runtime.kernels.matmul.tiles import MatmulTile, hopper_tile, portable_tile
from baton_runtime.kernels.norms import launch_rms_norm
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.rings import BOX, boxes_of

# Between them, these numbers of tokens take every tile that a weight can get.
SIZES = (*range(8, 64, 8), *range(64, 16384 + 1, 32))
SOON = False


class Product(NamedTuple):
    """As `Kernels.linear` takes it. If `adds`, the result is added to `out`."""

    x: Tensor
    weight: Tensor
    out: Tensor
    bias: Tensor | None = None
    norm: NormWeights | None = None
    gated: bool = False
    adds: bool = False


class Matmul:
    def __init__(self, device: torch.device) -> None:
        self._launch, self._processors = launch_options(device), processors(device)
        self._on_hopper, self._compiled = is_hopper(device), set[Hashable]()

    def __call__(self, product: Product) -> Tensor:
        """The first matmul of a kind, in a worker's warm-up, compiles that kind for every size."""
        x, weight, out, bias, norm, gated, adds = product
        kind = weight.shape, out.dtype, bias is None, norm and norm.weight.dtype, gated, adds
        if x.is_cuda and kind not in self._compiled:
            self._compiled.add(kind)
            self._compile(product)
        if len(x):
            self._run(self._with_norm_apart(product, tile := self._tile(product, len(x))), tile)
        return out

    def _compile(self, product: Product) -> None:
        """Each tile takes a second or two, so they compile side by side."""
        x, tiles = product.x.new_zeros(1, product.x.shape[1]), {self._tile(product, tokens) for tokens in SIZES}
        with ThreadPoolExecutor(len(tiles)) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            for tile in tiles:
                self._run(self._with_norm_apart(product._replace(x=x), tile), tile, compile_only=True)

    def _fits_hopper(self, weight: Tensor) -> bool:
        """The copy engine reads rows that begin at multiples of 16 bytes."""
        return self._on_hopper and weight.itemsize == 2 and weight.shape[1] % 8 == 0

    def _tile(self, product: Product, tokens: int) -> MatmulTile:
        if self._fits_hopper(weight := product.weight):
            return hopper_tile(
                tokens, *weight.shape, product.gated, product.norm is not None, self._processors
            )
        return portable_tile(tokens, weight.itemsize)

    def _with_norm_apart(self, product: Product, tile: MatmulTile) -> Product:
        if tile.norms or not product.norm:
            return product
        return product._replace(x=launch_rms_norm(product.x, product.norm, self._launch), norm=None)

    def _run(self, product: Product, tile: MatmulTile, compile_only: bool = False) -> None:
        x, weight, out, bias, norm, gated, adds = product
        (tokens, inputs), programs = x.shape, tile.count(len(x), len(weight))
        if not self._fits_hopper(weight):
            portable.matmul.run(
                x, weight, bias, out, tokens, *weight.shape, gated, adds, *tile[:3], grid=(programs,),
                warmup=compile_only, num_warps=2 if tile.outputs < 64 else 4, num_stages=tile.stages, **self._launch,
            )  # fmt: skip
            return
        hopper.matmul.run(
            None if norm else boxes_of(x, tile.tokens), boxes_of(weight, tile.outputs // (1 + gated)), bias, out,
            x if norm else None, *norm or (None, 0.0), tokens, out.shape[1], triton.cdiv(inputs, tile.inputs),
            inputs if norm else 0, gated, adds, tile.tokens, tile.outputs, tile.inputs // BOX.value, tile.stages, SOON,
            grid=(min(programs, tile.per_processor * self._processors),), warmup=compile_only,
            num_warps=max(4, tile.tokens // 16), maxnreg=168 if tile.tokens > 64 else 128 if tile.outputs >= 128 or norm else 80,
            **self._launch,
        )  # fmt: skip
