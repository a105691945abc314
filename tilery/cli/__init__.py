"""The `tilery` command. Each subcommand is a module with `add_arguments` and `execute`."""

from tilery.cli.entry import console, main

__all__ = ["console", "main"]
