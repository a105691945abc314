"""Winograd's algorithm, for any convolution that can be dealt into phases with stride 1."""
