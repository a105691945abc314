"""Workspaces: their manager, their arenas, and the arrays that live in them."""
