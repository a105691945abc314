"""Hearing a button while a cell runs. A kernel reads a widget's messages only between cells."""

from collections.abc import Callable
from typing import Any

from IPython import get_ipython


class EarlyClicks:
    """Looks at each request as it reaches the kernel, and passes it on unchanged.

    Where the kernel is not ipykernel it does nothing, and the click arrives in the usual way.
    """

    def __init__(self, button: Any, on_click: Callable[[], None]) -> None:
        kernel = getattr(get_ipython(), "kernel", None)
        stream: Any = getattr(kernel, "shell_stream", None)
        self._stream = stream
        self._deliver: Any = getattr(stream, "_recv_callback", None)
        self._has_own_thread = getattr(kernel, "shell_channel_thread", None) is not None
        words = button.model_id.encode(), b'"click"'

        def overhear(frames: list[Any]) -> Any:
            if any(all(word in frame for word in words) for frame in map(bytes, frames)):
                on_click()
            return self._deliver(frames)

        if self._deliver is not None:
            # `on_recv` would touch the socket, which belongs to another thread.
            stream._recv_callback = overhear

    @staticmethod
    def are_heard() -> bool:
        """It takes a private attribute of pyzmq, which another version may lack."""
        stream = getattr(getattr(get_ipython(), "kernel", None), "shell_stream", None)
        return callable(getattr(stream, "_recv_callback", None))

    def poll(self) -> None:
        """Before ipykernel 7, no thread reads requests during a cell."""
        if self._deliver is not None and not self._has_own_thread:
            self._stream.flush()

    def close(self) -> None:
        if self._deliver is not None:
            self._stream._recv_callback = self._deliver
