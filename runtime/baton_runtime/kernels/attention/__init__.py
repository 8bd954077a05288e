"""Triton kernels for attention."""
