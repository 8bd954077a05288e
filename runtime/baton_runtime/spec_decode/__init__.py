"""Speculative decoding: the speculator, which verifies draft tokens, and the drafters that propose them."""
