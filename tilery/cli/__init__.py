"""The `tilery` command."""

from tilery.cli.entry import console, main

__all__ = ["console", "main"]
