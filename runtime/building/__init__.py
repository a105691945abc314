"""What every backend builds with: the `Backend` protocol, and an export's layout and manifest."""
