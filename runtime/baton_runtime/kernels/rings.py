"""A ring of tiles in shared memory, which one warp of a Gluon kernel fills for the others."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BOX = gl.constexpr(64)  # columns of 16-bit values: the 128 bytes that one copy can swizzle
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


def boxes_of(matrix: Tensor, rows: int) -> TensorDescriptor:
    """For Hopper's copy engine, which fetches a box at a time, and gives zeros beyond the matrix."""
    return TensorDescriptor.from_tensor(matrix, [rows, BOX.value], SWIZZLED.value)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(each.index(index), ARRIVALS)
    return each


@gluon.jit
def release(barrier: gl.shared_memory_descriptor, wanted: gl.tensor = True) -> None:
    """One thread arrives for all the warps of a partition, so it waits until all have read the tile."""
    tl.debug_barrier()
    mbarrier.arrive(barrier, pred=wanted)
