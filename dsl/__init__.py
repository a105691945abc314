"""What to compute: nodes, filters, graphs, and modes and workspaces as descriptions."""
