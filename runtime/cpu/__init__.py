"""The CPU backend: kernels linked into a library, run by the C core, and exported as a shared library."""
