"""The router and the workers that serve a model."""
