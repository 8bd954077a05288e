"""The Baton operator and the `baton` command."""
