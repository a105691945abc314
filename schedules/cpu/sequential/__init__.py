"""Kernels that work in an order of their own: sorting, scanning, scattering, and steering a run."""
