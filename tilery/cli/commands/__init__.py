"""The subcommands. Most are a module with `add_arguments` and `execute`."""
