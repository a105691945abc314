"""What every backend builds with: the `Backend` protocol, the C toolchain, and the layout of an export."""
