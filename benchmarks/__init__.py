"""Tilery beside its peers (`python -m benchmarks`), and its overheads (`python -m benchmarks.overheads`)."""
