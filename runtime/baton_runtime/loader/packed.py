"""The reader of quantized weights, from a checkpoint's layout into that of `QuantizedMatrix`."""

import logging
from collections.abc import Callable, Collection, Iterable
from functools import cache

import torch
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import QuantizedMatrix, QuantScheme, pack, quantize
from baton_runtime.layers.config import QuantizationConfig
from baton_runtime.layers.weight_shards import WeightShard
from baton_runtime.options import ConfigurationError, NonFiniteModel, UnsupportedModel

log = logging.getLogger(__name__)

SCALES = ("weight_scale_inv", "weight_scale", "scales")  # whatever the name, a weight is multiplied by it
AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of the eight neighbouring outputs in a word
BLOCKS_AT_ONCE = 16  # of 128 rows: unpacking takes many times the memory of its result


class PackedWeights:
    def __init__(
        self, quantization: QuantizationConfig, names: Collection[str], tensor: Callable[[str], Tensor]
    ) -> None:
        self._quantization, self._names, self._tensor = quantization, names, tensor
        self._stored = cache(self._detect)

    def matrices(self) -> list[str]:
        """The checkpoint's names as they would be without quantization."""
        found = set()
        for name in self._names:
            module, _, kind = name.rpartition(".")
            if kind in ("qweight", "qzeros", *SCALES) and self._is_quantized(module):
                found.add(f"{module}.weight")
            else:
                found.add(name)
        return sorted(found)

    def scheme(self, modules: Iterable[str]) -> QuantScheme | None:
        """For one matmul of all these matrices. If they differ, they are dequantized."""
        if self._quantization.at_start:
            return QuantScheme("fp8", "fp8")
        first, *others = modules
        scheme = self._stored(first)
        if odd := next((module for module in others if self._stored(module) != scheme), None):
            log.warning("%s and %s are not quantized alike, so neither is in memory", first, odd)
            return None
        return scheme

    def load(self, shard: WeightShard) -> bool:
        """Returns false if neither the shard nor its tensor is quantized."""
        module, _, kind = shard.name.rpartition(".")
        target, scheme = shard.target, self._stored(module) if kind == "weight" else None
        shape = shard.shape or tuple(target.shape)
        if isinstance(target, Tensor):
            if scheme:
                whole = self._read(
                    module, scheme, shape, slice(0, shape[0]), slice(0, shape[1]), target.device
                )
                target.copy_(whole.dequantize()[shard.index])
            return scheme is not None
        rows, columns = shard.index
        assert isinstance(rows, slice) and isinstance(columns, slice)
        device, step = target.values.device, BLOCKS_AT_ONCE * max(128, scheme.rows if scheme else 1)
        starts = range(rows.start, rows.stop, step)
        runs = [slice(start, min(start + step, rows.stop)) for start in starts]
        if scheme:
            _check_shard(module, "outputs", rows, shape[-2], 8 if self._is_awq else scheme.rows)
            _check_shard(module, "inputs", columns, shape[-1], scheme.group or 1)
        for run, part in zip(runs, target.split([run.stop - run.start for run in runs]), strict=True):
            if scheme:
                part.copy_(self._read(module, scheme, shape, run, columns, device))
            else:  # scales are of whole rows, so that every layout has the same weights
                whole = quantize(self._checked(shard.name, shape)[run].to(device), target.scheme)
                part.copy_(QuantizedMatrix(whole.values[:, columns], whole.scales, whole.scheme))
        return True

    @property
    def _is_awq(self) -> bool:
        return self._quantization.method == "awq"

    def _scales_of(self, module: str) -> str | None:
        return next((name for kind in SCALES if (name := f"{module}.{kind}") in self._names), None)

    def _is_quantized(self, module: str) -> bool:
        values = f"{module}.{'qweight' if self._is_awq else 'weight'}"
        return not self._quantization.at_start and values in self._names and bool(self._scales_of(module))

    def _detect(self, module: str) -> QuantScheme | None:
        if not self._is_quantized(module):
            return None
        method, block, rounds = self._quantization.method, self._quantization.block, self._quantization.rounds
        if block and self._is_awq:
            return QuantScheme("int4", None, *block)
        weight, scales = self._tensor(f"{module}.weight"), self._tensor(str(self._scales_of(module)))
        if weight.dim() != 2:
            raise UnsupportedModel(f"unsupported model: quantized tensor {module}.weight is no matrix")
        if weight.dtype == torch.int8 and block and method == "w4afp8":
            return QuantScheme("int4", "fp8", 1, block[1])
        if weight.dtype == torch.int8 and block and method == "blockwise_int8":
            return QuantScheme("int8", "int8", *block)
        if weight.dtype != torch.float8_e4m3fn or method == "blockwise_int8":
            raise UnsupportedModel(f"unsupported model: tensor {module}.weight is {weight.dtype} in {method}")
        scheme = QuantScheme("fp8", "fp8" if rounds else None)
        if block and (
            scales.numel() == _blocks(weight.shape, block).numel() or scales.numel() not in (1, len(weight))
        ):
            return scheme._replace(rows=block[0], group=block[1])
        return scheme

    def _read(
        self,
        module: str,
        scheme: QuantScheme,
        shape: tuple[int, ...],
        rows: slice,
        columns: slice,
        device: torch.device,
    ) -> QuantizedMatrix:
        (outputs, inputs), name = shape, str(self._scales_of(module))
        group = scheme.group or inputs
        blocks, groups = _blocks(shape, (scheme.rows, group)), _scaled(columns, group)
        if scheme.weights == "int4" and inputs % group:
            raise ConfigurationError(f"the {inputs} inputs of {module} are no whole groups of {group}")
        if self._is_awq:  # inputs come first
            words = _scaled(rows, 8)
            nibbles = self._checked(f"{module}.qweight", (inputs, outputs // 8), torch.int32)[columns, words]
            zeros = self._checked(f"{module}.qzeros", (blocks[1], outputs // 8), torch.int32)[groups, words]
            scales = _finite(name, self._checked(name, blocks[::-1])[groups, rows]).to(device).T
            return pack(_unpack_awq(nibbles.to(device)), scales, _unpack_awq(zeros.to(device)), scheme)
        if not (scales := self._tensor(name)).is_floating_point():  # such as the bits of an exponent
            raise UnsupportedModel(f"unsupported model: tensor {name} is {scales.dtype}")
        if scales.numel() == 1 and not scheme.group:
            scales = scales.reshape(1, 1).expand(blocks)
        elif scales.squeeze().shape != tuple(
            size for size in blocks if size > 1
        ):  # ModelOpt adds axes of one
            self._checked(name, blocks)
        scales = _finite(name, scales.reshape(blocks)[_scaled(rows, scheme.rows), groups].float()).to(device)
        if scheme.weights != "int4":
            return QuantizedMatrix(
                self._checked(f"{module}.weight", shape)[rows, columns].to(device), scales, scheme
            )
        # Two signed neighbours in a byte, the first in its low half.
        pairs = self._checked(f"{module}.weight", (outputs, inputs // 2))[rows, _scaled(columns, 2)].to(
            device
        )
        return pack(torch.stack([pairs & 15, pairs >> 4 & 15], -1).flatten(1) ^ 8, scales, 8, scheme)

    def _checked(self, name: str, implied: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._names:
            raise ConfigurationError(f"the checkpoint lacks tensor {name}")
        tensor = require_shape(name, self._tensor(name), implied)
        if dtype and tensor.dtype != dtype:
            raise UnsupportedModel(f"unsupported model: tensor {name} is {tensor.dtype}, not {dtype}")
        return require_unquantized(name, tensor) if self._quantization.at_start else tensor


def require_shape(name: str, tensor: Tensor, implied: tuple[int, ...]) -> Tensor:
    if tensor.shape != implied:
        raise ConfigurationError(
            f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(implied)}"
        )
    return tensor


def require_unquantized(name: str, tensor: Tensor) -> Tensor:
    """Converting a quantized tensor without its scales would succeed, and give wrong text."""
    if tensor.itemsize == 1 or not tensor.is_floating_point():
        raise UnsupportedModel(f"unsupported model: tensor {name} is {tensor.dtype}, and has no scales")
    return tensor


def _finite(name: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise NonFiniteModel(f"tensor {name} holds NaN or infinity, which cannot scale a weight")
    return scales


def _check_shard(module: str, what: str, span: slice, whole: int, block: int) -> None:
    if span.start % block or (span.stop % block and span.stop != whole):
        raise ConfigurationError(
            f"a rank's {what} {span.start} to {span.stop} of {module} would split a block of {block}. "
            "Lower --tp-size, or raise --attn-dp-size for attention or --ep-size for experts"
        )


def _blocks(shape: tuple[int, ...], block: tuple[int, int]) -> torch.Size:
    return torch.Size(-(-size // side) for size, side in zip(shape, block, strict=True))


def _scaled(span: slice, unit: int) -> slice:
    return slice(span.start // unit, -(-span.stop // unit))


def _unpack_awq(words: Tensor) -> Tensor:
    """words: [inputs, outputs / 8]. Returns [outputs, inputs]."""
    return (words.T[:, None] >> words.new_tensor(AWQ_SHIFTS)[:, None] & 15).flatten(0, 1)
