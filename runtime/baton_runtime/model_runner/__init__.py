"""The model runner: it runs the scheduler's batches on one rank's device."""
