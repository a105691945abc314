"""The compiler's driver: it lowers a graph, has a backend build it, and keeps a session's state."""
