"""The check of the LoRA kernels, which also compiles all that a step with adapters needs."""

from functools import partial

import torch
from torch import Tensor

from baton_runtime.kernels.lora_table import SLOTS, LoRAUpdate
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.token_adapters import TokenAdapters
from baton_runtime.model_runner.kernel_checks.comparison import KernelComparison
from baton_runtime.model_runner.kernel_checks.layers import REFERENCE, MatmulKind, token_counts

RANKS = {1: 8, 2: 40, SLOTS - 1: 16}  # by slot


@torch.inference_mode()
def check_adapters(comparison: KernelComparison, matmuls: dict[MatmulKind, Linear], max_tokens: int) -> None:
    """With random adapters, since the real ones may come at any time."""
    for kind, linear in matmuls.items():
        if linear.lora_parts:
            _check_matmul(comparison, kind, linear, max_tokens)


def _check_matmul(comparison: KernelComparison, kind: MatmulKind, linear: Linear, max_tokens: int) -> None:
    (outputs, inputs), random, heights = kind.shape, comparison.random, linear.lora_heights
    matrices = {
        (part, slot): (random(rank, inputs) * inputs**-0.5, random(rank, height) * rank**-0.5)
        for part, height in enumerate(heights)
        for slot, rank in RANKS.items()
    }
    update, choices = LoRAUpdate.of(matrices, heights), torch.tensor([*RANKS, 0], dtype=torch.int32)
    norm = kind.norm_type and NormWeights(random(inputs).to(kind.norm_type), 1e-6)

    def run(x: Tensor, base: Tensor, slots: Tensor) -> Tensor:
        """The matmul itself is not fused with its norm and gate here, so it has other kernels too."""
        linear(
            x, norm, kind.gated, base.clone() if kind.adds else None, TokenAdapters(slots, {linear: update})
        )
        return comparison.ctx.kernels.add_low_rank(base, x, update, slots, kind.gated)

    for tokens in token_counts(max_tokens):
        x, base = random(tokens, inputs), random(tokens, outputs)
        slots = choices[torch.arange(tokens) % len(choices)].to(x.device)
        expected = REFERENCE.add_low_rank(base.clone(), x, update, slots, kind.gated)
        comparison.check(f"the adapters' update for {tokens} tokens", partial(run, x, base, slots), expected)
