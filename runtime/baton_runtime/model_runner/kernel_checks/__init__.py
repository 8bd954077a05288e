"""At start, a worker compares its fast kernels with their torch references, on the GPU that it has."""
