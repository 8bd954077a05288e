"""Triton kernels for MoE layers, and their torch references."""
