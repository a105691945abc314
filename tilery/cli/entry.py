"""From the words typed to a subcommand, and from whatever stops it to one line and an exit status."""

import argparse
import contextlib
import functools
import importlib.metadata
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tilery.cli.commands import bench, cache, check, doctor, export, plan, quantize, run, tune
from tilery.cli.commands.farm import add_commands
from tilery.cli.replies import Reply, printable, say, to_json
from tilery.dsl.errors import TileryError
from tilery.dsl.symbolic.lazy_tvm import hide_pytorch

COMMANDS = (run, plan, bench, tune, quantize, export, check, doctor, cache)
"""A module's name is its command, and its docstring is the help: a summary, and then the epilog."""

FAILED, MISUSED = 1, 2
INTERRUPTED, PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE  # as a shell reports those signals

EPILOG = """examples:
  tilery run model.onnx photo.jpg -o result.png
  tilery bench resnet50 --threads 2
  tilery export model.onnx --shape 1x3x224x224 -o model.so

`tilery COMMAND --help` tells more."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        # An abbreviation would stop working when a later flag shares it.
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        say("error", f"{message} (see `{self.prog} --help`)")
        raise SystemExit(MISUSED)


def console() -> int:
    """`main`, in a process that does nothing else."""
    hide_pytorch()
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # reports hold "×", and handles hold anything
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        print(end="", flush=True)
    except KeyboardInterrupt:
        say("error", "interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except TileryError as error:
        say("error", str(error))
        return FAILED
    except MemoryError as error:
        say("error", f"out of memory. {error}")
        return FAILED
    except OSError as error:
        _discard_output()
        say("error", str(error))
        return FAILED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        say("error", f"unexpected {type(error).__name__}: {error} (PYTHONDEVMODE=1 shows the traceback)")
        return FAILED
    return status


def _dispatch(words: Sequence[str]) -> int:
    try:
        arguments = parse(words)
    except SystemExit as stop:  # after help, or a usage error
        return int(stop.code or 0)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say("warning", str(message))
        return int(arguments.handler(arguments) or 0)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = parsers()
    if words and words[0] in commands:  # only a command's own parser lets files follow flags
        return commands[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """That of the whole command line, and each command's by name."""
    parser: argparse.ArgumentParser = _Parser(
        prog="tilery", description="Compile, run, measure and ship image models.", epilog=EPILOG
    )
    parser.add_argument("--version", action="version", version=f"tilery {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        summary, _, epilog = (module.__doc__ or "").partition("\n\n")
        command = subparsers.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary[:1].lower() + summary[1:].removesuffix("."),
            description=summary,
            epilog=epilog,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object in place of text")
        command.set_defaults(handler=functools.partial(_answer, module.execute))
    add_commands(subparsers)
    return parser, dict(subparsers.choices)


def _version() -> str:
    try:
        return importlib.metadata.version("tilery")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _answer(execute: Callable[[argparse.Namespace], Reply], arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # so that no library's chatter spoils the JSON
        reply = execute(arguments)
    print(to_json(reply.data) if arguments.json else printable(reply.text), flush=True)
    if reply.failure:
        say("error", reply.failure)
    return FAILED if reply.failure else 0


def _discard_output() -> None:
    """If stdout is what failed, keep Python from flushing it again at exit and complaining."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
