"""The graph file, and what it may hold."""
