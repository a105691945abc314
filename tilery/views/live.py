"""The progress of long work in a notebook. When the work ends it becomes static, or goes."""

import time
from typing import Any

from IPython.display import DisplayHandle, display

from tilery.runtime.system.progress import Progress, Work
from tilery.views import charts
from tilery.views.cells import after_a_reload, after_cell
from tilery.views.clicks import EarlyClicks
from tilery.views.markup import BLUE, TINT, Markup, bar, card, note, tag

REDRAW_SECONDS = 0.25
BAR_WIDTH = 560
HOW_TO_STOP = (
    "With no Stop button, as after a reload of the page, interrupt the kernel (■). "
    "That gives the report so far; after a reload, in the next cell that you run."
)
"""It is part of the static view, since a reloaded page cannot fetch a widget from a busy kernel."""
NOTHING = {"text/html": "", "text/plain": ""}


class LiveView(Progress):
    def __init__(self, work: Work) -> None:
        self._work, self._started = work, time.monotonic()
        self._due, self._done, self._note = self._started + work.delay, 0.0, ""
        self._points: tuple[list[float], list[float]] = [], []
        self._output: Any = None
        self._button: Any = None
        self._advice = note(HOW_TO_STOP) if work.stoppable else ""
        if work.stoppable and EarlyClicks.are_heard():
            self._show_button()
        self.update(0)

    def _show_button(self) -> None:
        import ipywidgets

        def stop(_: object = None) -> None:
            self.stop_requested = True

        self._button = ipywidgets.Button(description="Stop", tooltip="End the search, and keep what it found")
        self._button.on_click(stop)
        self._clicks = EarlyClicks(self._button, stop)
        self._button_output: Any = DisplayHandle()
        without_widget = {"text/plain": "To stop, interrupt the kernel."}
        self._button_output.display(self._button._repr_mimebundle_() | without_widget, raw=True)

    def update(self, done: float, note: str = "", value: float | None = None) -> None:
        self._done, self._note = done, note
        if self._button is not None:
            self._clicks.poll()
            if self.stop_requested:
                self._button.disabled, self._button.description = True, "Stopping…"
        if value is not None:
            self._points[0].append(done)
            self._points[1].append(value)
        if time.monotonic() >= self._due:
            self._draw()
            self._due = time.monotonic() + REDRAW_SECONDS

    def _html(self) -> Markup:
        work = self._work
        count = f"{self._done:.0f}" + (f" of {work.total:.0f}" if work.total else "") + f" {work.unit}"
        track = f"max-width:{BAR_WIDTH}px;line-height:0;overflow:hidden;background:{TINT}"
        share = [tag("div", bar(self._done / work.total, BLUE, BAR_WIDTH), style=track)] if work.total else []
        curve = charts.curve(*self._points, work.unit, work.curve, work.total) if work.curve else ""
        return card(
            work.title, f"{count}; {self._note}" if self._note else count, *share, curve, self._advice
        )

    def _draw(self) -> None:
        content = {"text/html": str(self._html()), "text/plain": f"{self._work.title}: {self._note}"}
        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(content, raw=True)
        else:
            self._output.update(content, raw=True)

    def close(self) -> None:
        if self._button is not None:
            self._clicks.close()
            self._button_output.update(NOTHING, raw=True)
            for widget in (self._button.layout, self._button.style, self._button):
                widget.close()
        self._advice = ""
        if self._work.stays:
            self._draw()
        elif self._output is not None:
            self._output.update(NOTHING, raw=True)

    def give_way_to(self, result: object) -> None:
        def take_down(outcome: Any) -> None:
            if outcome.result is result:
                self._output.update(NOTHING, raw=True)

        if self._output is not None:
            after_cell(take_down)

    def show(self, result: object) -> None:
        display(result)
        after_a_reload(lambda: display(result))
