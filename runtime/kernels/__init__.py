"""From scheduled kernels to loaded machine code, through the cache."""
