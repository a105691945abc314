"""Winograd's algorithm, for any convolution that polyphase decomposition reduces to stride 1."""
