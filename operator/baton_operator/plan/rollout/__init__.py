"""The rollout planner. Start with `planner.py`."""
