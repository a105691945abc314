"""Attention as one kernel: what counts as attention, and the rule that computes it."""
