"""The HTTP API without I/O: request bodies to token ids, and token ids to replies."""
