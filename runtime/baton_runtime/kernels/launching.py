"""Programmatic dependent launch: on Hopper and later, a kernel may start before the previous one ends.

A decode step is hundreds of short kernels, and this hides the gap between them. Until a kernel has called
`await_inputs` it may read only what no kernel of the step writes, such as weights, and must write nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(device: torch.device) -> dict[str, Any]:
    """For a kernel with the constant argument `EARLY`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


def is_hopper(device: torch.device) -> bool:
    """Whether it has the tensor core instructions that the Gluon kernels use. Later GPUs have others."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def shared_bytes(device: torch.device) -> int:
    """The most shared memory that a program may have. The interpreter takes Hopper's tiles."""
    if device.type != "cuda":
        return 227 << 10
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    """In place of `await_inputs`, for a kernel that runs beside the previous one."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def finish_after_previous(EARLY: tl.constexpr) -> None:
    """Such a kernel ends with this, because the next one waits only for it."""
    if EARLY:  # noqa: SIM102
        if tl.program_id(0) == 0:
            gdc_wait()
