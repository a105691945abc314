"""`python -m tilery`, which is the `tilery` command."""

import sys

from tilery.cli import main

if __name__ == "__main__":
    sys.exit(main())
