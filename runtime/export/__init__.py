"""Exported libraries: writing one from a session, and loading one with no TVM."""
