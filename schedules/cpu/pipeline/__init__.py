"""Schedules that follow from the structure of a definition, for custom kernels and ops with no rule."""
