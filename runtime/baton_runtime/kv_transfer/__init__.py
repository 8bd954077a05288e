"""KV transfer: moving a prompt's KV from a prefill worker to a decode worker."""
