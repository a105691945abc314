"""Every error that a user can cause. Each also inherits the builtin that it resembles."""

import difflib
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TileryError(Exception):
    """Base of every error that a user can cause."""

    subject: str | None = None
    """The node that the error is about, once that is known."""

    def __str__(self) -> str:
        message = str(self.args[0]) if self.args else ""
        return f"{self.subject}: {message}" if self.subject else message

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the whole traceback: the user's own frames, and the message."""
        return _own_traceback(self, type(self)(str(self)))


def _own_traceback(error: BaseException, alone: BaseException) -> list[str]:
    """`alone` stands for the error, with none of those that led to it."""
    kept, link = [], error.__traceback__
    while link is not None:
        is_ours = link.tb_frame.f_globals.get("__name__", "").startswith(("tilery.", "contextlib"))
        if is_ours and isinstance(error, KeyboardInterrupt) and not sys.flags.dev_mode:
            break  # it came in whatever library Tilery had called
        if sys.flags.dev_mode or not is_ours:
            kept.append(link)
        link = link.tb_next
    link = None
    for frame in reversed(kept):
        link = types.TracebackType(link, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
    shell = sys.modules["IPython"].get_ipython()
    return list(shell.InteractiveTB.structured_traceback(type(error), alone, link))


def brief_when_interrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """In IPython, the traceback of an interrupt then ends at the user's own line."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except KeyboardInterrupt as interrupt:
            if "IPython" in sys.modules:
                alone = KeyboardInterrupt(*interrupt.args)
                vars(interrupt)["_render_traceback_"] = functools.partial(_own_traceback, interrupt, alone)
            raise

    return call


class ArgumentError(TileryError, ValueError):
    """An argument has a value that makes no sense."""


class ShapeError(TileryError, ValueError):
    """Shapes do not fit together."""


class DTypeError(TileryError, TypeError):
    """A value has the wrong type or element type."""


class GraphError(TileryError, ValueError):
    """A graph, or a file that should hold one, is malformed."""


class FileError(TileryError, OSError):
    """A file cannot be read or written."""


class UnknownNameError(TileryError, KeyError):
    """No node, input or parameter has the name asked for."""

    @classmethod
    def among(cls, what: str, name: object, known: Iterable[str]) -> "UnknownNameError":
        """An error that lists the known names, or the closest if there are many."""
        if isinstance(handle := getattr(name, "handle", None), str):
            return cls(f"{name!r} is a node; give its handle, {handle!r}")
        names = list(known)
        if len(names) > 8:
            close = difflib.get_close_matches(str(name), names, n=4, cutoff=0.4) or names[:4]
            hint = f"of the {len(names)}, the closest are {', '.join(map(repr, close))}"
        else:
            hint = f"there {'is' if len(names) == 1 else 'are'} {', '.join(map(repr, names)) or 'none'}"
        return cls(f"no {what} is named {name!r}; {hint}")


class UnsupportedError(TileryError, NotImplementedError):
    """Tilery does not implement the operator, attribute or target that the message names."""


class SessionError(TileryError, RuntimeError):
    """A session cannot do this in its present modes or state."""


class RunStopped(TileryError, RuntimeError):
    """An `after` callback returned False. The next run starts from the top."""


class DivergenceError(TileryError, FloatingPointError):
    """`fit` met a loss or a weight that is not finite."""

    @property
    def losses(self) -> list[float]:
        """The loss of each step up to there."""
        return list(self.args[1])


class WorkspaceError(TileryError, RuntimeError):
    """A workspace, or an array in one, was used outside its scope or against its configuration."""


class MemoryLimitError(TileryError, MemoryError):
    """A plan needs more bytes than the machine, a workspace or `memory_limit` allows."""

    least_bytes: int | None = None
    """If `memory_limit` was too small, one that can be met."""


class ToolchainError(TileryError, RuntimeError):
    """TVM or the C compiler is missing, has the wrong version, or failed."""


class SlowPathWarning(UserWarning):
    """A layer with much arithmetic has no fast kernel. Its results are still right."""


def warn(warning: Warning) -> None:
    """From the user's own line, however deep in Tilery this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("tilery."):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)


@contextmanager
def compiling(subject: str | None = None) -> Iterator[None]:
    """Like `about`. Any other error from inside, such as one of TVM's or LLVM's, is owned up to."""
    try:
        yield
    except TileryError as error:
        error.subject = error.subject or subject
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        AttributeError,
        AssertionError,
        RuntimeError,
    ) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        fault = GraphError(
            "cannot be lowered. The fault is Tilery's, unless the graph comes from a damaged file or a "
            "kernel from your own pass. Please report it; the mode CODEGEN_DISABLE may avoid it "
            f"({type(error).__name__}: {cause})"
        )
        fault.subject = subject or "the graph"
        raise fault from error


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Name `subject` in errors raised inside, unless they name something already."""
    try:
        yield
    except TileryError as error:
        error.subject = error.subject or subject
        raise
