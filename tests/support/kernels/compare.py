"""The comparison of a Triton kernel with torch: on a GPU in bfloat16, or interpreted in float32."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.lora_table import SLOTS, LoRAUpdate
from baton_runtime.kernels.reference import Kernels, NormWeights
from baton_runtime.layers.attention.interface import AttentionMetadata, PagedSequences

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-4
torch_kernels, fused = Kernels(), FusedKernels(DEVICE, deterministic=True)


def convert_float(data, source, target, rounding, original=interpreter._convert_float):
    """The interpreter loses the carry when it rounds to FP8, which halves 1.97. A GPU rounds like torch."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return original(data, source, target, rounding)
    return torch.from_numpy(np.array(data)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


interpreter._convert_float = convert_float


def add_like_tensor_cores(monkeypatch):
    """The interpreter's products then add 16 at a time, in order, whatever their sizes."""

    def dot(builder, a, b, sums, *_):
        total, left, right = sums.data, a.data.astype(np.float64), b.data.astype(np.float64)
        for start in range(0, len(right), 16):
            total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def random(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


def exact(value):
    """The reference runs in float32, so the tolerance is the kernel's own error."""
    if isinstance(value, NormWeights):
        return NormWeights(value.weight.float(), value.eps)
    return value.float().clone() if isinstance(value, torch.Tensor) else value


def assert_close(ours, theirs, looser=1):
    torch.testing.assert_close(ours.float(), theirs, atol=TOLERANCE * looser, rtol=TOLERANCE * looser)


def metadata_of(counts, lengths, page_size, padding=0):
    """With `padding`, as a graph has it: that many more sequences and tokens."""
    lengths = np.array(lengths + [1] * padding)
    needed = -(-lengths // page_size)
    pages = np.random.default_rng(0).permutation(needed.sum())
    arrays = [np.cumsum([0, *counts] + [0] * padding), np.cumsum([0, *needed]), lengths]
    host = [array.astype(np.int32) for array in (*arrays, (lengths - 1) % page_size + 1, pages)]
    device = PagedSequences(*(torch.from_numpy(array).to(DEVICE) for array in host))
    decodes = counts.count(1)
    return AttentionMetadata(
        PagedSequences(*host), device, decodes, len(counts) - decodes, sum(counts) + padding, padding > 0
    )


def adapter_case(tokens, inputs, heights, ranks):
    """x, y, the matrices by part and slot, and the tokens' slots. An adapter's rank differs between parts.

    Runs of tokens share an adapter at first, as in prompts, and later each has its own, or none.
    """
    torch.manual_seed(0)
    slots = [*range(1, len(ranks)), SLOTS - 1]
    matrices = {
        (part, slot): (random(rank, inputs, scale=inputs**-0.5), random(rank, height, scale=rank**-0.5 / 2))
        for part, height in enumerate(heights)
        for slot, rank in zip(slots, np.roll(ranks, part).tolist(), strict=True)
        if rank
    }
    chosen = torch.tensor([0, *slots], dtype=torch.int32)[torch.randint(len(slots) + 1, (tokens,))]
    chosen[: tokens // 2], chosen[: tokens // 4] = slots[-1], 0
    chosen[-1] = 1
    return random(tokens, inputs), random(tokens, sum(heights)), matrices, chosen.to(DEVICE)


def assert_adapts_like_torch(tokens, inputs, heights, ranks, gated):
    x, y, matrices, chosen = adapter_case(tokens, inputs, heights, ranks)
    theirs = exact(y)
    for (part, slot), (down, up) in matrices.items():
        theirs.split(heights, 1)[part][chosen == slot] += exact(x)[chosen == slot] @ exact(down).T @ exact(up)
    ours = fused.add_low_rank(y, x, LoRAUpdate.of(matrices, heights), chosen, gated)
    assert_close(ours, torch_kernels.silu_gate(theirs) if gated else theirs, looser=2)


def assert_same_bits_in_any_batch_and_slot(tokens, inputs, heights, ranks, gated, parts):
    """Each of `parts` is a slice of the tokens, which runs alone with the adapters in other slots."""
    x, y, matrices, chosen = adapter_case(tokens, inputs, heights, ranks)
    whole = fused.add_low_rank(y.clone(), x, LoRAUpdate.of(matrices, heights), chosen, gated)
    moved = {(part, SLOTS - slot): pair for (part, slot), pair in reversed(matrices.items())}
    update, chosen = LoRAUpdate.of(moved, heights), (SLOTS - chosen) % SLOTS
    for own in parts:
        alone = fused.add_low_rank(y[own].clone(), x[own].clone(), update, chosen[own].clone(), gated)
        assert torch.equal(alone, whole[own]), own
