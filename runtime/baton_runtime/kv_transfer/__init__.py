"""Moving KV from prefill workers to decode workers."""
