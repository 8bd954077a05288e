"""The `baton` command, with `baton serve` and `baton simulate`."""
