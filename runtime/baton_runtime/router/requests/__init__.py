"""A request while it runs: its choices, their attempts on workers, and retries."""
