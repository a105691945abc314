"""Bytes: the pure planner, the plan that it makes, and the blocks that hold a plan."""
