"""The graph file: writing it, reading it, and validating the ops that it holds."""
