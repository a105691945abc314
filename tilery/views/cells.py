"""Acting on the end of the notebook cell that is running."""

from collections.abc import Callable
from typing import Any

from IPython import get_ipython


def after_cell(action: Callable[[Any], None]) -> None:
    """Call `action` once, with IPython's `ExecutionResult`."""
    events = get_ipython().events

    def once(result: Any) -> None:
        events.unregister("post_run_cell", once)
        if result is not None:
            action(result)

    events.register("post_run_cell", once)


def cancel_queued_cells(is_wanted: Callable[[], bool]) -> None:
    """A kernel drops the cells that wait behind one that fails, so this one counts as interrupted."""

    def fail(result: Any) -> None:
        if result.success and is_wanted():
            result.error_in_exec = KeyboardInterrupt()

    after_cell(fail)


def after_a_reload(action: Callable[[], None]) -> None:
    """Call `action` in the next cell, if a reloaded page runs that. Such a page misses this cell's output."""
    shell = get_ipython()

    def page() -> object:
        return shell.get_parent().get("header", {}).get("session")

    def once(_: object) -> None:
        shell.events.unregister("pre_run_cell", once)
        if page() != first:
            action()

    first = page()
    shell.events.register("pre_run_cell", once)
