"""The tensor operations of a step: fused Triton kernels, and a torch reference for each."""
