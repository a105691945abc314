"""Work that an interrupt must not cut short. Python raises one only in the main thread, so others do it."""

import _thread
import collections
import queue
from collections.abc import Callable, Sequence


def run_in_threads(
    actions: Sequence[Callable[[], object]], threads: int, on_done: Callable[[int], None]
) -> None:
    """Do each action whole or not at all, and tell `on_done` how many are done.

    After an interrupt or an error, those under way finish and no other starts. `threading.Thread` and
    `concurrent.futures` take locks in Python code, where an interrupt leaves them held for good.
    """
    waiting, outcomes = collections.deque(actions), queue.SimpleQueue[BaseException | None]()

    def work(working: _thread.LockType) -> None:
        with working:
            while True:
                try:
                    action = waiting.popleft()
                except IndexError:
                    return
                try:
                    action()
                    outcomes.put(None)
                except BaseException as error:
                    outcomes.put(error)

    locks = [_thread.allocate_lock() for _ in range(min(threads, len(actions)))]
    try:
        for lock in locks:
            _thread.start_new_thread(work, (lock,))
        for count in range(1, len(actions) + 1):
            if (error := outcomes.get()) is not None:
                raise error
            on_done(count)
    finally:
        waiting.clear()
        for lock in locks:
            with lock:
                pass


def uninterrupted(action: Callable[[], object]) -> None:
    """Do all of `action` or none of it. This is for changes in place, which no one assignment can make."""
    run_in_threads([action], 1, lambda _: None)


def stoppable(action: Callable[[], int], stop: Callable[[], object]) -> int:
    """The result of a native call that may never end. After an interrupt, `stop` is called until it has."""
    outcome, running, wanted = queue.SimpleQueue[int](), _thread.allocate_lock(), [action]

    def work() -> None:
        with running:
            for pending in list(wanted):
                outcome.put(pending())

    try:
        _thread.start_new_thread(work, ())
        return outcome.get()
    finally:
        wanted.clear()
        while not running.acquire(timeout=0.01):
            stop()
        running.release()
