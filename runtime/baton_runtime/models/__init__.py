"""The model families, built from the shared layers."""
