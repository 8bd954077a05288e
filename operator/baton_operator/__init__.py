"""The operator and the `baton` command: an `InferenceService` as pods, or as processes on one host."""

__version__ = "0.1.0"
