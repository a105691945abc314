"""Running it: the memory plan, workspaces, the kernel cache, sessions and the C core."""
