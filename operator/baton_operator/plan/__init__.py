"""The planners, from observed state to the next writes and the status. No I/O. Start with `resource.py`."""
