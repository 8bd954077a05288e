"""`baton tune`, which measures the fastest MoE tiles on this GPU."""
