"""Speculative decoding: one verifier, and the drafters behind it."""
