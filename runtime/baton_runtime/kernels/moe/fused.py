"""The operations of `ExpertKernels` in Triton. None waits for the device, so all can be captured."""

from collections.abc import Callable
from typing import cast

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.launching import launch_options, shared_bytes
from baton_runtime.kernels.matmul.launch import Matmul, Product
from baton_runtime.kernels.moe import experts, routing
from baton_runtime.kernels.moe.reference import (
    AddExpertOutputs,
    ExpertKernels,
    ExpertWeights,
    Routing,
    TopKConfig,
)
from baton_runtime.kernels.moe.tiles import MoETiles, Tile, power_of_two
from baton_runtime.kernels.reference import Kernels, NormWeights


class FusedExpertKernels(ExpertKernels):
    """What is compiled depends only on the number of tokens rounded up to a power of two."""

    def __init__(self, kernels: Kernels, device: torch.device, tiles_for: Callable[[int], MoETiles]) -> None:
        super().__init__(kernels)
        self._launch, self._tiles_for = launch_options(device), tiles_for
        self._matmul = Matmul(device)
        self._stacked_rows = (
            128 if shared_bytes(device) >= 160 << 10 else 32
        )  # of all a token's experts together
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

    def score(self, x: Tensor, norm: NormWeights, router: Tensor) -> tuple[Tensor, Tensor]:
        normed, logits = torch.empty_like(x), x.new_empty(len(x), len(router), dtype=torch.float32)
        return normed, self._matmul(Product(x, router, logits, norm=norm, normed=normed))

    def route(
        self,
        logits: Tensor,
        config: TopKConfig,
        correction_bias: Tensor | None,
        num_actual_tokens: Tensor | None,
    ) -> Routing:
        weights = logits.new_empty(len(logits), config.top_k)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        groups = config.groups if config.top_groups < config.groups else 1
        members = config.experts // groups
        routing.route[(len(logits),)](
            logits, correction_bias, num_actual_tokens, chosen, weights, config.scale, groups, members,
            config.top_groups, config.top_k, config.sigmoid, config.renormalize, power_of_two(groups),
            power_of_two(members), num_warps=1, **self._launch,
        )  # fmt: skip
        return Routing(chosen, weights)

    def beside(self, tokens: int, work: Callable[[], object]) -> Callable[[], object]:
        if not (side := self._side) or not self._tiles_for(power_of_two(tokens)).overlap:
            return super().beside(tokens, work)
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            work()
        return lambda: main.wait_stream(side)

    def run(self, x: Tensor, routed: Routing, weights: ExpertWeights) -> AddExpertOutputs:
        (tokens, top_k), (count, hidden, width) = routed.experts.shape, weights.down.shape
        (ups, downs), tiles = cast("tuple[Tensor, Tensor]", weights), self._tiles_for(power_of_two(tokens))
        up, down, inner = tiles.up, tiles.down, x.new_empty(tokens * top_k, width)
        if max(up.tokens, down.tokens) > 1:
            groups = self._group(routed.experts, count)
        if up.tokens > 1:
            self._grouped_matmul(x, ups, inner, groups, up, is_up=True)
        else:
            experts.up_by_pair[(triton.cdiv(ups.shape[1], 32), len(inner))](
                x, ups, inner, routed.experts, top_k, ups.shape[1], hidden, weights.gated, 32,
                512 // x.itemsize, num_warps=4, num_stages=4, **self._launch,
            )  # fmt: skip
        if down.tokens == 1:
            return lambda add_to: self._down_by_token(inner, downs, routed, add_to)
        outputs = x.new_empty(len(inner), hidden)
        self._grouped_matmul(inner, downs, outputs, groups, down, is_up=False)
        return lambda add_to: self._combine(outputs, routed, add_to)

    def _group(self, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
        tokens, top_k = chosen.shape
        members, counts = chosen.new_empty(count, tokens), chosen.new_empty(count)
        block, warps = (128, 4) if tokens <= 128 else (1024, 8)
        routing.group[(count,)](
            chosen,
            members,
            counts,
            tokens,
            top_k,
            power_of_two(top_k),
            block,
            num_warps=warps,
            **self._launch,
        )
        return members, counts

    def _grouped_matmul(
        self, x: Tensor, weight: Tensor, out: Tensor, groups: tuple[Tensor, Tensor], tile: Tile, is_up: bool
    ) -> None:
        (count, height, inputs), pairs, tokens = weight.shape, len(out), groups[0].shape[1]
        # Each expert may end in a tile of one pair, and none has more pairs than there are tokens.
        ragged = (pairs + min(count, pairs) * (tile.tokens - 1)) // tile.tokens
        tiles = min(ragged, count * triton.cdiv(tokens, tile.tokens))
        experts.grouped[(tiles * triton.cdiv(height, tile.outputs),)](
            x, weight, out, *groups, tokens, count, pairs // tokens, height, inputs, is_up,
            height > out.shape[1], power_of_two(count), tile.tokens, tile.outputs, tile.inputs,
            num_warps=tile.warps, num_stages=tile.stages, **self._launch,
        )  # fmt: skip

    def _down_by_token(self, inner: Tensor, weight: Tensor, routed: Routing, out: Tensor) -> Tensor:
        (tokens, top_k), (_, hidden, width) = routed.experts.shape, weight.shape
        choices = max(experts.LEAST_COLUMNS.value, power_of_two(top_k))
        outputs = max(1, self._stacked_rows // choices)
        experts.down_by_token[(triton.cdiv(hidden, outputs), tokens)](
            inner, weight, out, *routed, top_k, hidden, width, choices, outputs, 256 // inner.itemsize,
            num_warps=self._stacked_rows // 16, num_stages=4, **self._launch,
        )  # fmt: skip
        return out

    def _combine(self, outputs: Tensor, routed: Routing, out: Tensor) -> Tensor:
        (tokens, hidden), block = out.shape, 1024
        experts.combine[(tokens, triton.cdiv(hidden, block))](
            outputs, *routed, out, routed.experts.shape[1], hidden, block, **self._launch
        )
        return out
