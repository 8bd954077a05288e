"""Turns an `InferenceService` into pods on Kubernetes, or into processes on one host."""

__version__ = "0.1.0"
