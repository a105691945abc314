"""Every byte of a run: what the steps need, where the planner puts it, and the blocks that hold it."""
