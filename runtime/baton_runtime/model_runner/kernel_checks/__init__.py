"""Kernel checks: at start, a worker compares its GPU's kernels with their torch references."""
