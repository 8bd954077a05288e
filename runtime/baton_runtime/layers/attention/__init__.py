"""Attention: the two mixers (layer.py and mla.py), and the backends that run on the paged KV cache."""
