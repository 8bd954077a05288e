"""Quantized matrices as they lie in memory, whatever their checkpoint's format, and their arithmetic.

4-bit values are unsigned, eight to an int32. A group's values are dealt out to its words like cards, so that
one nibble of neighbouring words gives neighbouring inputs, and a GPU thread unpacks just what it multiplies.
The value that stands for zero is the lowest four bits of the group's scale, which a 16-bit one leaves unused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Number = Literal["fp8", "int8", "int4"]

STORAGE = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int32}
LARGEST = {"fp8": 448.0, "int8": 127.0}
GROUPS = (32, 64, 128)
LEAST_RANGE = 1e-12  # so that a row of zeros has a scale to divide by


class QuantScheme(NamedTuple):
    """A scale belongs to a block of `rows` outputs and `group` inputs. A group of 0 is all the inputs.

    A GPU rounds each token's `activations` with a scale for each group, which it finds as it runs.
    """

    weights: Number
    activations: Number | None
    rows: int = 1
    group: int = 0

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 1

    @property
    def packing(self) -> int:
        return 8 if self.weights == "int4" else 1


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix [outputs, inputs], or a stack of them. It has those methods of a tensor that layers use."""

    values: Tensor  # [..., outputs, inputs / packing]
    scales: Tensor  # float32 [..., outputs / rows, groups]
    scheme: QuantScheme

    @classmethod
    def empty(cls, shape: Sequence[int], scheme: QuantScheme, device: torch.device) -> "QuantizedMatrix":
        *stack, outputs, inputs = shape
        values = torch.empty(
            *stack, outputs, inputs // scheme.packing, dtype=STORAGE[scheme.weights], device=device
        )
        return cls(
            values, torch.empty(*stack, outputs // scheme.rows, scheme.groups(inputs), device=device), scheme
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], self.values.shape[-1] * self.scheme.packing))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> "QuantizedMatrix":
        """One matrix of a stack."""
        return QuantizedMatrix(self.values[index], self.scales[index], self.scheme)

    def split(self, heights: list[int], dim: int = 0) -> list["QuantizedMatrix"]:
        """Views of runs of outputs, which `dim` must count."""
        scales = self.scales.split([height // self.scheme.rows for height in heights], dim)
        return [
            QuantizedMatrix(*pair, self.scheme)
            for pair in zip(self.values.split(heights, dim), scales, strict=True)
        ]

    def chunk(self, count: int, dim: int) -> list["QuantizedMatrix"]:
        return self.split([self.shape[dim] // count] * count, dim)

    def copy_(self, source: "QuantizedMatrix") -> None:
        """The source's blocks may be a multiple as high, and its last ones may be cut short."""
        scales = source.scales.repeat_interleave(source.scheme.rows // self.scheme.rows, -2)
        self.values.copy_(source.values)
        self.scales.copy_(scales[..., : self.scales.shape[-2], :])

    def dequantize(self) -> Tensor:
        """Returns float32 [..., outputs, inputs]."""
        *_, outputs, inputs = self.shape
        scales = self.scales.repeat_interleave(self.scheme.rows, -2)[..., :outputs, :, None]
        if self.scheme.weights != "int4":
            padded = _grouped(self.values.float(), self.scheme.group).mul_(scales).flatten(-2)
            return padded[..., :inputs].contiguous()  # oneDNN takes hundreds of times as long with gaps
        words, bits = self.values.unflatten(-1, (scales.shape[-2], 1, -1)), scales.view(torch.int32)
        nibbles = (words >> _shifts(words.device) & 15).flatten(-2)
        return torch.mul(nibbles - (bits & 15), (bits & -16).view(torch.float32)).flatten(-2)


Matrix = Tensor | QuantizedMatrix


class KVScales(NamedTuple):
    """What a layer's FP8 keys and values are multiplied by. A latent is both, so they are equal."""

    keys: float = 1.0
    values: float = 1.0


def tensors_of(matrix: Matrix) -> list[Tensor]:
    return [matrix.values, matrix.scales] if isinstance(matrix, QuantizedMatrix) else [matrix]


def quantize(x: Tensor, scheme: QuantScheme) -> QuantizedMatrix:
    """x: [..., rows, inputs], to the nearest 8-bit numbers, with a scale for each row and group.

    16-bit values often lie halfway between two of those, so the kernel does the very same arithmetic.
    """
    groups = _grouped(x.float(), scheme.group)
    scales = groups.abs().amax(-1).clamp(min=LEAST_RANGE) * (1 / LARGEST[scheme.weights])
    scaled = (groups * scales.reciprocal()[..., None]).flatten(-2)[..., : x.shape[-1]]
    values = (scaled.round() if scheme.weights == "int8" else scaled).to(STORAGE[scheme.weights])
    return QuantizedMatrix(values, scales, scheme._replace(rows=1))


def write_rows(cache: Tensor, slots: Tensor, rows: Tensor, scale: float | None) -> None:
    """cache: [slots, ...], in FP8 if there is a `scale`. What is too large for that is clamped."""
    if scale:
        rounded = (rows.float() / scale).clamp(-LARGEST["fp8"], LARGEST["fp8"]).to(cache.dtype)
        cache, rows = cache.view(torch.uint8), rounded.view(torch.uint8)
    cache[slots] = rows


def read_rows(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """cache: [slots, ...]. FP8 rows come without their scale."""
    if cache.dtype == dtype:
        return cache.index_select(0, slots)
    return cache.view(torch.uint8).index_select(0, slots).view(cache.dtype).to(dtype)


def pack(nibbles: Tensor, scales: Tensor, zeros: Tensor | int, scheme: QuantScheme) -> QuantizedMatrix:
    """nibbles: [..., outputs, inputs], from 0 to 15; scales and zeros: [..., outputs, groups]."""
    dealt = nibbles.int().unflatten(-1, (-1, 8, scheme.group // 8)) << _shifts(nibbles.device)
    bits = scales.float().contiguous().view(torch.int32) & -16 | zeros
    return QuantizedMatrix(dealt.sum(-2, dtype=torch.int32).flatten(-2), bits.view(torch.float32), scheme)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)[:, None]


def _grouped(x: Tensor, group: int) -> Tensor:
    group = group or x.shape[-1]
    padded = F.pad(x, (0, -x.shape[-1] % group)) if x.shape[-1] % group else x
    return torch.unflatten(padded, -1, (-1, group))
