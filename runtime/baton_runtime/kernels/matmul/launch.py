"""The launch of a matmul: which kernel takes it, and with which tile."""

from collections.abc import Hashable, Iterable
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
SIZES = (8, 16, 32, *range(64, 16384 + 1, 64))


class Product(NamedTuple):
    """As `Kernels.linear` takes it. If `adds`, the result is added to `out`."""

    x: Tensor
    weight: Tensor
    out: Tensor
    bias: Tensor | None = None
    norm: NormWeights | None = None
    gated: bool = False
    adds: bool = False
    normed: Tensor | None = None  # receives x after its norm


class Matmul:
    def __init__(self, device: torch.device) -> None:
        self._launch, self._processors = launch_options(device), processors(device)
        self._on_hopper, self._compiled = is_hopper(device), set[Hashable]()

    def __call__(self, product: Product, sizes: Iterable[int] = SIZES) -> Tensor:
        """The first matmul of a kind, in a worker's warm-up, compiles that kind for all `sizes`."""
        x, weight, out, bias, norm, gated, adds, _ = product
        kind = weight.shape, out.dtype, bias is None, norm and norm.weight.dtype, gated, adds
        if len(x):
            if x.is_cuda and kind not in self._compiled:
                self._compiled.add(kind)
                self._compile(product._replace(x=x[:1]), sizes)
            self._run(product, self._tile(product, len(x)))
        return out

    def fits_hopper(self, weight: Tensor) -> bool:
        """The copy engine reads rows that begin at multiples of 16 bytes."""
        return self._on_hopper and weight.itemsize == 2 and weight.shape[1] % 8 == 0

    def _compile(self, product: Product, sizes: Iterable[int]) -> None:
        """Each tile takes a second or two, so they compile side by side. One that fails does so when used."""
        tiles = {self._tile(product, tokens) for tokens in sizes}
        with ThreadPoolExecutor(len(tiles)) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            for tile in tiles:
                self._run(product, tile, compile_only=True)

    def _tile(self, product: Product, tokens: int) -> MatmulTile:
        height, inputs = product.weight.shape
        if self.fits_hopper(product.weight):
            return hopper_tile(tokens, height, inputs if product.norm else 0, self._processors)
        return portable_tile(tokens, product.weight.itemsize)

    def _run(self, product: Product, tile: MatmulTile, compile_only: bool = False) -> None:
        x, weight, out, bias, norm, gated, adds, normed = product
        if norm and not tile.norms:
            x, norm, normed = launch_rms_norm(x, norm, self._launch, normed), None, None
        (tokens, inputs), tiles = x.shape, tile.needed(len(x), len(weight))
        if self.fits_hopper(weight):
            hopper.matmul.run(
                None if norm else boxes_of(x, tile.tokens), boxes_of(weight, tile.outputs // (1 + gated)),
                bias, out, x if norm else None, normed, *norm or (None, 0.0), tokens, out.shape[1],
                triton.cdiv(inputs, tile.inputs), inputs if norm else 0, gated, adds, tile.tokens,
                tile.outputs, tile.inputs // BOX.value, tile.stages, grid=(min(tiles, self._processors),),
                warmup=compile_only, num_warps=max(4, tile.tokens // 16), maxnreg=hopper.registers(tile),
                **self._launch,
            )  # fmt: skip
        else:
            portable.matmul.run(
                x, weight, bias, out, tokens, *weight.shape, gated, adds, *tile[:3], grid=(tiles,),
                warmup=compile_only, num_warps=2 if tile.outputs < 64 else 4, num_stages=tile.stages,
                **self._launch,
            )  # fmt: skip
