"""The launch of a matmul: which kernel takes it, and with which tile."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.launching import is_hopper, launch_options, processors
from baton_runtime.kernels.matmul import hopper, portable
from baton_runtime.kernels.matmul.tiles import MOST_NORMED_INPUTS, NORMING_TILE, hopper_tile, portable_tile
from baton_runtime.kernels.norms import launch_rms_norm
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.rings import BOX, boxes_of

# Between them, these numbers of tokens take every tile that a weight can get.
SIZES = (*range(8, 64, 8), *range(64, 16384 + 1, 32))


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
        self._launch, self._processors, self._on_hopper = (
            launch_options(device),
            processors(device),
            is_hopper(device),
        )
        self._compiled: set[Hashable] = set()

    def __call__(self, product: Product) -> Tensor:
        """The first matmul of a kind, in a worker's warm-up, compiles that kind for every size."""
        x, weight, out, bias, norm, gated, adds = product
        # The copy engine reads rows that begin at multiples of 16 bytes.
        fits = self._on_hopper and x.itemsize == 2 and not (x.shape[1] % 8 or x.data_ptr() % 16)
        run = self._hopper if fits else self._portable
        kind = run, weight.shape, out.dtype, bias is None, norm and norm.weight.dtype, gated, adds
        if x.is_cuda and kind not in self._compiled:
            self._compiled.add(kind)
            tiles = {
                (hopper_tile(n, len(weight), self._processors) if fits else portable_tile(n, x.itemsize)): n
                for n in SIZES[::-1]
            }
            for tokens in {1, 16, *tiles.values()}:
                run(
                    product._replace(
                        x=x.new_zeros(tokens, x.shape[1]), out=out.new_zeros(tokens, out.shape[1])
                    )
                )
        if len(x):
            run(product)
        return out

    def _hopper(self, product: Product) -> None:
        x, weight, out, bias, norm, gated, adds = product
        (tokens, inputs), tile = x.shape, hopper_tile(len(x), len(weight), self._processors)
        if norm and tokens <= NORMING_TILE.tokens and inputs <= MOST_NORMED_INPUTS:
            tile = NORMING_TILE
        elif norm:
            x, norm = launch_rms_norm(x, norm, self._launch), None
        programs = min(tile.count(tokens, len(weight)), tile.per_processor * self._processors)
        registers = 168 if tile.tokens > 64 else 128 if tile.outputs >= 128 or norm else 80
        hopper.matmul[(programs,)](
            None if norm else boxes_of(x, tile.tokens), boxes_of(weight, tile.outputs // (1 + gated)), bias, out,
            x if norm else None, *norm or (None, 0.0), tokens, out.shape[1], triton.cdiv(inputs, tile.inputs),
            inputs if norm else 0, gated, adds, tile.tokens, tile.outputs, tile.inputs // BOX.value, tile.stages, False,
            num_warps=max(4, tile.tokens // 16), maxnreg=registers, **self._launch,
        )  # fmt: skip

    def _portable(self, product: Product) -> None:
        x, weight, out, bias, norm, gated, adds = product
        x, tile = launch_rms_norm(x, norm, self._launch) if norm else x, portable_tile(len(x), x.itemsize)
        portable.matmul[(tile.count(len(x), len(weight)),)](
            x, weight, bias, None, out, 0.0, len(x), *weight.shape, gated, adds, *tile[:3], 0, 0, False,
            num_warps=2 if tile.outputs < 64 else 4, num_stages=tile.stages, **self._launch,
        )  # fmt: skip
