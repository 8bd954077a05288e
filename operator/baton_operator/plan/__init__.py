"""From observed state to the next change and the status. No I/O."""
