"""Schedules for GPUs, and their translation to Metal."""
