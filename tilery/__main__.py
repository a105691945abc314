"""The command line: `python -m tilery COMMAND`."""

import argparse
import sys

from tilery.dsl.errors import TileryError
from tilery.runtime.tuning.commands import add_commands


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tilery")
    add_commands(parser.add_subparsers(dest="command", required=True))
    arguments = parser.parse_args()
    try:
        arguments.handler(arguments)
    except TileryError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
