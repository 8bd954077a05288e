"""Commands beside the server: `baton bench`, `baton tune` and `baton status`."""
