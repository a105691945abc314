"""Kernels for CPUs: one design, parametrized by vector width, registers and caches."""
