"""The vision encoder (a ViT) of every family. Each rank of the first pipeline stage holds all of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.norm import NormSpec, RMSNorm
from baton_runtime.layers.vision.attention import AttendPacked, packed_attention
from baton_runtime.layers.vision.config import MergerNames, VisionConfig
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.protocol.images import Image

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: (x * 1.702).sigmoid_().mul_(x),
}


class ReplicatedWeight(LoadableModule):
    """A weight of any shape, perhaps with a bias for its first dimension."""

    def __init__(self, name: str, shape: Sequence[int], bias: bool, ctx: BuildContext) -> None:
        super().__init__()
        self._name, self.weight = name, ctx.empty(*shape)
        self.bias = ctx.empty(shape[0]) if bias else None

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._name}.weight", self.weight)
        if self.bias is not None:
            yield WeightShard(f"{self._name}.bias", self.bias)


class VisionNorm(ReplicatedWeight):
    def __init__(self, name: str, width: int, config: VisionConfig, ctx: BuildContext) -> None:
        super().__init__(name, [width], not config.rms_norm, ctx)
        self._eps, self._kernels = config.eps, ctx.kernels

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return self._kernels.rms_norm(x, NormWeights(self.weight, self._eps))
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self._eps)


class VisionLayer(nn.Module):
    def __init__(self, prefix: str, config: VisionConfig, ctx: BuildContext) -> None:
        super().__init__()
        names, width = config.names, config.width

        def linear(parts: Sequence[str], height: int, inputs: int) -> Linear:
            return Linear({f"{prefix}.{part}": height for part in parts}, inputs, ctx, True, quantized=False)

        self.attention_norm, self.mlp_norm = (
            VisionNorm(f"{prefix}.{name}", width, config, ctx) for name in names.norms
        )
        self.qkv = linear(names.qkv, 3 * width // len(names.qkv), width)
        self.out = linear([names.out], width, width)
        self.up = linear(names.up, config.inner, width)
        self.down = linear([names.down], width, config.inner)
        self._heads, self._gated = config.heads, len(names.up) == 2
        self._activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor, attend: AttendPacked, cos_sin: Tensor | None) -> Tensor:
        """x: [patches, width]"""
        qkv = self.qkv(self.attention_norm(x)).view(len(x), 3, self._heads, -1)
        x = x.add_(self.out(attend(qkv, cos_sin).flatten(1)))
        inner = self.up(self.mlp_norm(x), gated=self._gated)
        return x.add_(self.down(inner if self._gated else self._activation(inner)))


class PatchMerger(nn.Module):
    """Makes a token of each cell's patches. It norms `normed` values at a time: a patch's, or a cell's."""

    def __init__(
        self, names: MergerNames, normed: int, hidden: int, config: VisionConfig, ctx: BuildContext
    ) -> None:
        super().__init__()
        self._normed, self._merged = normed, (merged := config.width * config.merge**2)
        self.norm = VisionNorm(names.norm, normed, config, ctx)
        heights = [merged] * (len(names.projection) - 1) + [hidden]
        self.projection = nn.ModuleList(
            Linear({name: height}, merged, ctx, config.projection_bias, quantized=False)
            for name, height in zip(names.projection, heights, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        """x: [patches, width]. Returns [cells, hidden]."""
        out: Tensor = self.norm(x.view(-1, self._normed)).view(-1, self._merged)
        for number, linear in enumerate(self.projection):
            out = linear(F.gelu(out) if number else out)
        return out


class PatchPooler(nn.Module):
    """Makes a token of the average of each cell's patches, as Gemma 3 does."""

    def __init__(self, names: MergerNames, hidden: int, config: VisionConfig, ctx: BuildContext) -> None:
        super().__init__()
        assert names.pooled_norm
        self._patches, self._kernels = config.merge**2, ctx.kernels
        self.norm = VisionNorm(names.norm, config.width, config, ctx)
        self.pooled_norm = RMSNorm(names.pooled_norm, config.width, NormSpec(config.eps, offset=1.0), ctx)
        self.projection = ReplicatedWeight(names.projection[0], [config.width, hidden], False, ctx)

    def forward(self, x: Tensor) -> Tensor:
        """x: [patches, width]. Returns [cells, hidden]."""
        pooled = self.norm(x).unflatten(0, (-1, self._patches)).mean(1)
        return self._kernels.rms_norm(pooled, self.pooled_norm.norm) @ self.projection.weight


class VisionEncoder(nn.Module):
    """The patches of a cell stay together, and so do the cells of a window."""

    def __init__(self, config: VisionConfig, hidden: int, ctx: BuildContext) -> None:
        super().__init__()
        self._config, self._ctx = config, ctx
        names, width, rules = config.names, config.width, config.rules
        kernel = [config.frames] * bool(config.frames) + [config.patch] * 2
        self.patches = ReplicatedWeight(names.patches, [width, 3, *kernel], config.patch_bias, ctx)
        self.position_embedding = None
        if names.position_embedding and config.positions:
            shape = [config.positions, width]
            self.position_embedding = ReplicatedWeight(names.position_embedding, shape, False, ctx)
        self.layers = nn.ModuleList(
            VisionLayer(names.layer.format(i), config, ctx) for i in range(config.depth)
        )
        self.merger = (
            PatchPooler(names.merger, hidden, config, ctx)
            if names.merger.pooled_norm
            else PatchMerger(names.merger, width, hidden, config, ctx)
        )
        self.deepstack = nn.ModuleList(
            PatchMerger(each, width * config.merge**2, hidden, config, ctx) for each in names.deepstack
        )
        self._mean, self._std = torch.tensor([rules.mean, rules.std], device=ctx.device)[..., None, None]
        self._frequencies, half = None, width // config.heads // 2
        if config.rope_theta:
            self._frequencies = (1 / config.rope_theta ** (torch.arange(0, half, 2) / half)).to(ctx.device)

    def forward(self, images: Sequence[Image]) -> Sequence[Tensor]:
        """Each image's embeddings, row by row, then its DeepStack features: [1 + those, tokens, hidden]."""
        config, device, area = self._config, self._ctx.device, self._config.merge**2
        orders, windows = zip(*(_by_window(image, config.window) for image in images), strict=True)
        pairs = list(zip(images, orders, strict=True))
        x = torch.cat([self._embed(image, self._upload(order)) for image, order in pairs])
        cos_sin = None
        if self._frequencies is not None:
            positions = np.concatenate([_patch_positions(i, order, config.merge) for i, order in pairs])
            angles = (self._upload(positions)[:, :, None] * self._frequencies).flatten(1)
            cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        whole = packed_attention([image.tokens * area for image in images], device)
        windowed = (
            packed_attention((np.concatenate(windows) * area).tolist(), device) if config.window else whole
        )
        features = list[Tensor]()
        for number, layer in enumerate(self.layers):
            x = layer(x, whole if number in config.whole else windowed, cos_sin)
            if number in config.deepstack:
                features.append(self.deepstack[len(features)](x))
        # One image at a time, since the sums of a pooler's matmul depend on its number of rows.
        merged = torch.cat([self.merger(own) for own in x.split([image.tokens * area for image in images])])
        parts = torch.stack([merged, *features]).split([image.tokens for image in images], dim=1)
        return [part[:, self._upload(order.argsort())] for part, order in zip(parts, orders, strict=True)]

    def _embed(self, image: Image, order: Tensor) -> Tensor:
        """The patches of the cells `order`: [patches, width]."""
        config, merge, patch = self._config, self._config.merge, self._config.patch
        pixels = self._upload(np.frombuffer(image.pixels, np.uint8).copy())
        cells = pixels.view(image.rows, merge, patch, image.columns, merge, patch, 3)
        patches = cells.permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 1)[order].flatten(0, 2)
        values = (patches * config.rules.scale).sub_(self._mean).div_(self._std).to(self._ctx.dtype)
        frames = values[:, :, None].expand(-1, -1, config.frames or 1, -1, -1)
        x = F.linear(frames.flatten(1), self.patches.weight.flatten(1), self.patches.bias)
        if self.position_embedding:
            grid = _stretched(self.position_embedding.weight, image.rows * merge, image.columns * merge)
            by_cell = grid.reshape(image.rows, merge, image.columns, merge, -1).transpose(1, 2)
            x += by_cell.flatten(0, 1)[order].flatten(0, 2)
        return x

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array).to(self._ctx.device, non_blocking=True)


def _stretched(table: Tensor, rows: int, columns: int) -> Tensor:
    """table: [side * side, width]. Returns [rows, columns, width], with the same corners."""
    side = math.isqrt(len(table))
    square = table[: side * side].view(1, side, side, -1).permute(0, 3, 1, 2).float()
    grid: Tensor = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
    return grid[0].permute(1, 2, 0).to(table.dtype)


def _by_window(image: Image, side: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The cells' numbers, one window after another, and how many each window has. 0 is one window."""
    side = side or max(image.rows, image.columns)
    row, column = np.divmod(np.arange(image.tokens), image.columns)
    window = row // side * -(-image.columns // side) + column // side
    return window.argsort(kind="stable"), np.bincount(window)


def _patch_positions(image: Image, order: NDArray[np.intp], merge: int) -> NDArray[np.intp]:
    """The row and column of each patch of these cells: [patches, 2]."""
    cells = np.stack(np.divmod(order, image.columns), axis=1)
    inside = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
    positions: NDArray[np.intp] = (cells[:, None] * merge + inside).reshape(-1, 2)
    return positions
