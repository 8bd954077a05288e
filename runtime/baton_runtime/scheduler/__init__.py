"""Which tokens run in which step, and who holds which page. It knows nothing of tensors."""
