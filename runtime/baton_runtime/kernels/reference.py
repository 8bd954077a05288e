"""The torch reference for each fused kernel of a dense layer and of sampling. It is also the CPU path."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.checksum_reference import reference_checksum
from baton_runtime.kernels.lora_table import LoRAUpdate
from baton_runtime.kernels.quantized.matrix import KVScales, Matrix, QuantizedMatrix, write_rows
from baton_runtime.protocol.non_finite import NON_FINITE_TOKEN

# The columns of a row of sampling parameters. All are int32; the first two hold a float32's bits.
TEMPERATURE, TOP_P, TOP_K, SEED_LOW, SEED_HIGH = range(SAMPLING_COLUMNS := 5)

Word = TypeVar("Word", int, Tensor)
Gating = Literal["silu", "sigmoid", "silu_first"]  # a gate's function; the last one comes before the norm


class NormWeights(NamedTuple):
    weight: Tensor  # of the activations' type, or float32
    eps: float


class Kernels:
    def rms_norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        """x: [..., width]"""
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        return (unit.to(norm.weight.dtype) * norm.weight).to(x.dtype)

    def silu_gate(self, x: Tensor) -> Tensor:
        """x: [tokens, 2 * width], the gate and then the value."""
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value

    def gelu_gate(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * value

    def relu_squared(self, x: Tensor) -> Tensor:
        """x: [tokens, width], which may be overwritten."""
        return x.relu().square()

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x: [tokens, width], which may be overwritten; gate: likewise, and its rows may have gaps."""
        return x * gate.sigmoid()

    def token_gate(self, x: Tensor, source: Tensor, weight: Tensor) -> Tensor:
        """x: [tokens, width], which may be overwritten, times one sigmoid for each token.

        That is of the product of source: [tokens, inputs] and weight: [1, inputs].
        """
        return x * F.linear(source, weight).sigmoid()

    def gated_norm(self, x: Tensor, gate: Tensor, norm: NormWeights, group: int, gating: Gating) -> Tensor:
        """x and gate are as in `sigmoid_gate`. The norm has weights for one `group` of values, or for all."""
        opening = (gate.float().sigmoid() if gating == "sigmoid" else F.silu(gate.float())).unflatten(
            1, (-1, group)
        )
        groups, first = x.float().unflatten(1, (-1, group)), gating == "silu_first"
        weights = NormWeights(norm.weight.float().view(-1, group), norm.eps)
        out = self.rms_norm(groups * opening, weights) if first else self.rms_norm(groups, weights) * opening
        return out.flatten(1).to(x.dtype)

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
        """x: [tokens, inputs]; weight: [outputs, inputs].

        `norm` comes before the matmul. After it comes either `silu_gate`, or an addition in place.
        """
        if norm:
            x = self.rms_norm(x, norm)
        if add_to is not None:
            return (add_to if bias is None else add_to.add_(bias)).addmm_(x, weight.T)
        x = F.linear(x, weight, bias)
        return self.silu_gate(x) if gated else x

    def quantized_linear(
        self,
        x: Tensor,
        weight: QuantizedMatrix,
        bias: Tensor | None = None,
        *,
        norm: NormWeights | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """Rounding the activations would gain nothing here, so only a GPU does."""
        return self.linear(x, weight.dequantize().to(x.dtype), bias, norm=norm, gated=gated, add_to=add_to)

    def linear_for(self, weight: Matrix) -> Callable[..., Tensor]:
        return self.quantized_linear if isinstance(weight, QuantizedMatrix) else self.linear

    def add_low_rank(self, y: Tensor, x: Tensor, update: LoRAUpdate, slots: Tensor, gated: bool) -> Tensor:
        """y: [tokens, outputs], the base matmul of x: [tokens, inputs]. It is updated in place.

        slots: int32 [tokens], each token's in the update's table. `gated` applies `silu_gate` to the result.
        """
        for slot in filter(None, slots.unique().tolist()):
            rows = (slots == slot).nonzero()[:, 0]
            for entry, part in zip(update.table[:, slot].tolist(), y.split(update.heights, 1), strict=True):
                if entry:
                    down, up = update.matrices(entry, x.shape[1], part.shape[1])
                    part.index_add_(0, rows, x[rows] @ down.T @ up)
        return self.silu_gate(y) if gated else y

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
        """Norm and rotate queries and keys, write keys and values to their slots, and return the queries.

        qkv: [tokens, (heads + 2 * kv_heads) * width], which may be overwritten. Its rows may have gaps.
        cos_sin: [max positions, rotary], cosines then sines, for the first `rotary` values of a head
        keys, values: [pages, page_size, kv_heads, width], in FP8 if there are `scales`
        `interleaved` pairs neighbours, instead of the two halves of those values.
        """
        kv_heads, width = keys.shape[2:]
        heads = qkv.view(len(qkv), -1, width)
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms:
            q, k = self.rms_norm(q, norms[0]), self.rms_norm(k, norms[1])
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
        rotated, half = torch.cat([q, k], dim=1), cos.shape[-1]
        rotary = rotated[..., : 2 * half]
        low, high = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        write_rows(keys.flatten(0, 1), slots, rotated[:, -kv_heads:], scales.keys if scales else None)
        write_rows(values.flatten(0, 1), slots, v, scales.values if scales else None)
        return rotated[:, :-kv_heads]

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
        """Rotate the end of each query in place. Norm each latent, rotate its key, and store both.

        q: [tokens, heads, nope + rotary]; latents: [tokens, rank + rotary]. Their rows may have gaps.
        cache: [pages, page_size, 1, rank + rotary], in FP8 if there are `scales`
        `interleaved` pairs neighbours, instead of the two halves.
        """
        rank, rotary = len(norm.weight), cos_sin.shape[1]
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
        both = torch.cat([q[..., -rotary:], latents[:, None, rank:]], dim=1)
        low, high = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, dim=-1)
        pairs = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=3 if interleaved else 2)
        rotated = pairs.flatten(2).to(q.dtype)
        q[..., -rotary:] = rotated[:, :-1]
        rows = torch.cat([self.rms_norm(latents[:, :rank], norm), rotated[:, -1]], dim=1)
        write_rows(cache.flatten(0, 2), slots, rows, scales.keys if scales else None)

    def copy_slots(self, pool: Tensor, slots: Tensor, packed: Tensor, into_pool: bool) -> None:
        """pool: [layers, all slots, width]; packed: [layers, len(slots), width]; slots: int64."""
        if into_pool:
            pool.index_copy_(1, slots, packed)
        else:
            torch.index_select(pool, 1, slots, out=packed)

    def checksum(self, data: Tensor) -> Tensor:
        """data: [bytes], uint8. Returns an int64 scalar, the same on every device."""
        return reference_checksum(data)

    def sample(self, logits: Tensor, params: Tensor, positions: Tensor) -> Tensor:
        """logits: [sequences, vocabulary]; params: [sequences, SAMPLING_COLUMNS]. Returns int32 tokens.

        A draw is the argmax after adding Gumbel noise that is a hash of seed, position and token. So it does
        not depend on the batch or the worker, and rounding in the logits rarely changes it.
        A row with NaN or positive infinity gives NON_FINITE_TOKEN.
        """
        peaks, tokens = logits.max(-1)
        sound = peaks < torch.inf
        for row in (params[:, TEMPERATURE] * sound).nonzero().flatten().tolist():
            tokens[row] = _draw(logits[row].float(), params[row], int(positions[row]))
        return tokens.where(sound, NON_FINITE_TOKEN).int()


def _draw(logits: Tensor, params: Tensor, position: int) -> Tensor:
    temperature, top_p = params[:TOP_K].view(torch.float32).tolist()
    top_k, low, high = params[TOP_K:].tolist()
    scores = (logits - logits.max()) / temperature
    candidates = torch.arange(len(logits), device=logits.device)
    if 0 < top_k < len(logits):
        candidates = candidates[logits >= logits.topk(top_k).values[-1]]
    first = _mix((low + _mix(position + 1)) & 0xFFFFFFFF)
    bits = _mix((_mix(candidates ^ first) + _mix((high ^ first) & 0xFFFFFFFF)) & 0xFFFFFFFF)
    scores = scores[candidates]
    noisy = scores - torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))
    weights = scores.exp()
    # A token is inside top-p if the likelier ones weigh less than p. If not, neither is any as unlikely.
    while True:
        best = noisy.argmax()
        likelier = scores > scores[best]
        if top_p >= 1 or not likelier.any() or weights[likelier].sum() < top_p * weights.sum():
            return candidates[best]
        noisy = noisy.where(likelier, -torch.inf)


def _mix(x: Word) -> Word:
    """A bijection of 32-bit words with good avalanche. The factors keep products inside int64."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)
