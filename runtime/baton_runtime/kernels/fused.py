"""The operations of `Kernels` in Triton."""

import torch
import triton
from torch import Tensor

from baton_runtime.kernels import elementwise, gates, lora, sampling
from baton_runtime.kernels.checksum import fused_checksum
from baton_runtime.kernels.launching import launch_options
from baton_runtime.kernels.lora_table import LoRAUpdate
from baton_runtime.kernels.matmul.launch import Matmul, Product
from baton_runtime.kernels.norms import launch_rms_norm
from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.kernels.reference import SAMPLING_COLUMNS, Gating, Kernels, NormWeights

MOST_PORTABLE_TOKENS = 8  # for more, cuBLAS is faster than the portable matmul, and its sums depend on them


class FusedKernels(Kernels):
    """Tensors are contiguous. Every kernel is compiled by the warm-up, so none compiles late."""

    def __init__(self, device: torch.device, deterministic: bool = False) -> None:
        self._launch, self._matmul = launch_options(device), Matmul(device)
        self.deterministic = deterministic

    def rms_norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        return launch_rms_norm(x, norm, self._launch)

    def silu_gate(self, x: Tensor) -> Tensor:
        return self._gate(x, gelu=False)

    def gelu_gate(self, x: Tensor) -> Tensor:
        return self._gate(x, gelu=True)

    def _gate(self, x: Tensor, gelu: bool) -> Tensor:
        tokens, width, block = len(x), x.shape[1] // 2, 1024
        out = x.new_empty(tokens, width)
        elementwise.apply_gate[(tokens, triton.cdiv(width, block))](
            x, out, width, gelu, block, **self._launch
        )
        return out

    def relu_squared(self, x: Tensor) -> Tensor:
        (tokens, width), block = x.shape, 1024
        gates.relu_squared[(tokens, triton.cdiv(width, block))](x, width, block, **self._launch)
        return x

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        (tokens, width), block = x.shape, 1024
        gates.sigmoid_gate[(tokens, triton.cdiv(width, block))](
            x, gate, gate.stride(0), width, block, **self._launch
        )
        return x

    def token_gate(self, x: Tensor, source: Tensor, weight: Tensor) -> Tensor:
        (tokens, width), inputs = x.shape, source.shape[1]
        blocks = triton.next_power_of_2(width), triton.next_power_of_2(inputs)
        gates.token_gate[(tokens,)](
            x, source, weight, width, inputs, *blocks, num_warps=min(8, max(1, max(blocks) // 512)),
            **self._launch,
        )  # fmt: skip
        return x

    def gated_norm(self, x: Tensor, gate: Tensor, norm: NormWeights, group: int, gating: Gating) -> Tensor:
        (tokens, width), block = x.shape, triton.next_power_of_2(group)
        rows = max(1, 1024 // block)
        gates.gated_norm[(tokens, triton.cdiv(width, rows * group))](
            x, gate, norm.weight, norm.eps, gate.stride(0), width, group, len(norm.weight) > group,
            gating == "sigmoid", gating == "silu_first", rows, block, num_warps=4 if block <= 2048 else 8,
            **self._launch,
        )  # fmt: skip
        return x

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: NormWeights | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        takes_all = self.deterministic or self._matmul.fits_hopper(weight)
        if not takes_all and len(x) > MOST_PORTABLE_TOKENS:
            return super().linear(x, weight, bias, norm=norm, gated=gated, add_to=add_to)
        out = x.new_empty(len(x), len(weight) // (1 + gated)) if add_to is None else add_to
        product = Product(x.contiguous(), weight, out, bias, norm, gated, add_to is not None)
        return self._matmul(product) if takes_all else self._matmul(product, [MOST_PORTABLE_TOKENS])

    def add_low_rank(self, y: Tensor, x: Tensor, update: LoRAUpdate, slots: Tensor, gated: bool) -> Tensor:
        return lora.add_low_rank(y, x, update, slots, gated, self._launch)

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[NormWeights, NormWeights] | None,
        cos_sin: Tensor,
        positions: Tensor,
        slots: Tensor,
        keys: Tensor,
        values: Tensor,
        scales: KVScales | None = None,
        interleaved: bool = False,
    ) -> Tensor:
        tokens, (kv_heads, width) = len(qkv), keys.shape[2:]
        heads = qkv.shape[1] // width - 2 * kv_heads
        elementwise.rotate_and_store[(tokens, triton.cdiv(heads + kv_heads, elementwise.HEADS_PER_PROGRAM))](
            qkv,
            norms[0].weight if norms else None,
            norms[1].weight if norms else None,
            cos_sin,
            positions,
            slots,
            keys,
            values,
            norms[0].eps if norms else 0.0,
            scales.keys if scales else None,
            scales.values if scales else None,
            STRIDE=qkv.stride(0),
            HEADS=heads,
            KV_HEADS=kv_heads,
            WIDTH=width,
            ROTARY=cos_sin.shape[1],
            INTERLEAVED=interleaved,
            BLOCK_HEADS=elementwise.HEADS_PER_PROGRAM,
            BLOCK_HALF=triton.next_power_of_2(width // 2),
            num_warps=2,
            **self._launch,
        )
        return qkv.as_strided((tokens, heads, width), (qkv.stride(0), width, 1))

    def rotate_and_store_mla(
        self,
        q: Tensor,
        latents: Tensor,
        norm: NormWeights,
        cos_sin: Tensor,
        interleaved: bool,
        positions: Tensor,
        slots: Tensor,
        cache: Tensor,
        scales: KVScales | None = None,
    ) -> None:
        (tokens, heads, width), rank, rotary, block = q.shape, len(norm.weight), cos_sin.shape[1], 16
        elementwise.rotate_and_store_mla[(tokens, 1 + triton.cdiv(heads, block))](
            q, latents, norm.weight, cos_sin, positions, slots, cache, norm.eps,
            scales.keys if scales else None, q.stride(0), latents.stride(0), cos_sin.stride(0), heads, width,
            rank, rotary, interleaved, block, triton.next_power_of_2(rank),
            triton.next_power_of_2(rotary // 2), num_warps=2, **self._launch,
        )  # fmt: skip

    def copy_slots(self, pool: Tensor, slots: Tensor, packed: Tensor, into_pool: bool) -> None:
        layers, count, width = packed.shape
        block = min(2048, triton.next_power_of_2(width))
        elementwise.copy_slots[(count, layers)](pool, slots, packed, pool.shape[1], width, block, into_pool)

    def checksum(self, data: Tensor) -> Tensor:
        return fused_checksum(data)

    def sample(self, logits: Tensor, params: Tensor, positions: Tensor) -> Tensor:
        sequences, vocab = logits.shape
        out = positions.new_empty(sequences)
        block = min(8192, triton.next_power_of_2(vocab))
        sampling.sample[(sequences,)](
            logits, params, positions, out, vocab, SAMPLING_COLUMNS, block, num_warps=16, **self._launch
        )
        return out
