"""The scheduler: which tokens run in which step. It knows nothing of tensors."""
