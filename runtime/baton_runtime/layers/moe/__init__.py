"""Mixture-of-experts (MoE) layers: routing, experts, dispatchers and load balancing (EPLB)."""
