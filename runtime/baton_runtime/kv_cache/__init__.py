"""KV cache management: which request holds which page, and the prefix cache. No torch."""
