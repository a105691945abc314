"""`python -m tilery`, which is the `tilery` command."""

import sys

from tilery.cli import console

if __name__ == "__main__":
    sys.exit(console())
