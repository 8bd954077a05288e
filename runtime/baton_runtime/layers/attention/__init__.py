"""Paged causal attention: one interface, and its backends."""
