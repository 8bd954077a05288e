"""The operator's I/O: watches, the work queue, the reconciler and writes to the API server."""
