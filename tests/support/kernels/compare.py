"""The comparison of a Triton kernel with torch: on a GPU in bfloat16, or interpreted in float32."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.reference import Kernels, LoRAUpdate, NormWeights
from baton_runtime.layers.attention.interface import AttentionMetadata, PagedSequences

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-4
torch_kernels, fused = Kernels(), FusedKernels(DEVICE)


def convert_float(data, source, target, rounding, original=interpreter._convert_float):
    """The interpreter loses the carry when it rounds to FP8, which halves 1.97. A GPU rounds like torch."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return original(data, source, target, rounding)
    return torch.from_numpy(np.array(data)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


interpreter._convert_float = convert_float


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


def assert_adapts_like_torch(tokens, inputs, heights, rank, gated, adapters=5):
    """Runs of tokens share an adapter at first, as in prompts, and later each has its own, or none."""
    torch.manual_seed(0)
    x, y = random(tokens, inputs), random(tokens, sum(heights))
    down = random(adapters, len(heights), rank, inputs, scale=inputs**-0.5)
    up = random(adapters, sum(heights), rank, scale=rank**-0.5 / 2)
    chosen = torch.randint(adapters + 1, (tokens,), dtype=torch.int32, device=DEVICE)
    chosen[: tokens // 2], chosen[: tokens // 4] = adapters, 0
    chosen[-1] = 1
    theirs = torch_kernels.add_low_rank(
        exact(y), exact(x), LoRAUpdate(exact(down), exact(up), heights), chosen, gated
    )
    assert_close(fused.add_low_rank(y, x, LoRAUpdate(down, up, heights), chosen, gated), theirs, looser=2)
