"""The caller's arrays, on their way into a run and out of it."""
