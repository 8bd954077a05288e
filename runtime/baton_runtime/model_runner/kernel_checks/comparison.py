"""The random inputs of a kernel check, and the comparison of its result with the reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.options import FaultyKernel

# Shares of the reference's norm. A wrong kernel is off by about the whole of it.
ROUNDING = 0.03
ROUNDING_TO_8_BITS = 0.15


class KernelComparison:
    def __init__(self, ctx: BuildContext) -> None:
        self.ctx, self._generator = ctx, torch.Generator(ctx.device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.ctx.device).to(self.ctx.dtype)

    def check(
        self, kernel: str, run: Callable[[], Tensor], reference: Tensor, most: float = ROUNDING
    ) -> None:
        """`kernel` names it for the user."""
        try:
            error = float((run().float() - reference.float()).norm())
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's and FlashInfer's share no base class
            raise self._fault(f"{kernel} does not run", " ".join(str(failure).split())[:300]) from None
        if not error <= most * (size := float(reference.float().norm())):
            raise self._fault(
                f"{kernel} differs from torch", f"by {error:.3g} in a result of norm {size:.3g}"
            )

    def check_same_bits(self, kernel: str, in_batch: Tensor, alone: Tensor) -> None:
        """For a deterministic worker. Another GPU or compiler might not keep the kernels' order of sums."""
        if not in_batch.equal(alone):
            raise self._fault(f"{kernel} depends on the batch", "set --no-deterministic to accept that")

    def _fault(self, what: str, detail: str) -> FaultyKernel:
        device = self.ctx.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return FaultyKernel(f"faulty kernel: {what} on {card}: {detail}")
