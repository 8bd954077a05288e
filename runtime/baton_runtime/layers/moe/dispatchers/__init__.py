"""MoE dispatchers, which take tokens to experts on other ranks."""
