"""Quantized matrices, and the Triton kernels that multiply by them."""
