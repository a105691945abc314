"""The dashboard of `ty.explore`: one tab each for memory, layers and kernels."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython import get_ipython
from IPython.display import display

from tilery.dsl import formats
from tilery.dsl.display import show_bytes
from tilery.dsl.errors import TileryError
from tilery.dsl.modes import SessionMode
from tilery.runtime.inspection.profile import StepProfile
from tilery.runtime.memory.plan import Plan
from tilery.runtime.sandbox import Sandbox
from tilery.runtime.system.progress import SILENCED
from tilery.views import cards, figures, plan_picture
from tilery.views.markup import RED, Markup, card, joined, milliseconds, note, table, tag
from tilery.views.search import matches
from tilery.views.source import listing

PLAN_MODES = (SessionMode.INPUT_INSIDE, SessionMode.OUTPUT_INSIDE, SessionMode.CODEGEN_DISABLE)
"""One of each pair that changes a plan."""
LANGUAGES = {
    "Relax": ("relax", "python"),
    "TIR": ("source", "python"),
    "Assembly": ("assembly", "gas"),
    "Metal": ("metal_source", "cpp"),
}
STALE, SAVED = "tilery-stale", "tilery-saved"
HIDE_LOST_WIDGET = Markup(
    f".jp-OutputArea-child:has(+ * .{SAVED}) .jupyter-widgets.jp-OutputArea-output:not(:has(*))"
    "{display:none}"
)
"""Without its kernel, a widget is the bare text "model not found". JupyterLab has no fallback for it."""
LIMITS = [("none", "none"), *((f"{2 ** (-n / 2):.1%}", 2 ** (-n / 2)) for n in range(1, 15))]
"""The slider's stops, as shares of the plan that has no limit."""

_by_cell: dict[str, "Explorer"] = {}


class Explorer(widgets.Tab):  # type: ignore[misc]
    """The widget, over a sandbox that it owns.

    Attributes:
        controls: Each control and display, by name.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox: Sandbox | None = sandbox
        self.controls: dict[str, Any] = {}
        self._draw: list[Callable[[], None]] = []
        self._drawn: set[int] = set()
        self._plan: Plan | None = None
        self._saved_class = f"{SAVED}-{uuid.uuid4().hex}"
        tabs = [self._memory(sandbox), self._layers(sandbox), self._kernels(sandbox)]
        hiding = tag("style", f".{self._saved_class}{{display:none}}")
        tabs[0].children += (widgets.HTML(hiding, layout={"display": "none"}),)
        super().__init__(tabs, titles=("Memory", "Layers", "Kernels"), layout={"max_width": "62em"})
        self.observe(self._open_tab, "selected_index")
        self._open_tab()
        _replace_in_cell(self)

    def _open_tab(self, _: object = None) -> None:
        """A tab does its work only once it is looked at."""
        if self.selected_index is not None and self.selected_index not in self._drawn:
            self._drawn.add(self.selected_index)
            self._draw[self.selected_index]()

    def _tab(
        self, name: str, rows: list[dict[str, Any]], shown: dict[str, Any], draw: Callable[[], None]
    ) -> Any:
        status = widgets.HTML()
        self.controls |= (
            {key: control for row in rows for key, control in row.items()}
            | shown
            | {f"{name} status": status}
        )

        def redraw(_: object = None) -> None:
            with _reporting(status, list(shown.values())):
                draw()

        for control in (control for row in rows for control in row.values()):
            control.observe(redraw, "value")
        self._draw.append(redraw)
        boxes = [widgets.HBox(list(row.values()), layout={"flex_flow": "row wrap"}) for row in rows]
        return widgets.VBox([*boxes, status, *shown.values()])

    def _memory(self, sandbox: Sandbox) -> Any:
        modes = {
            mode.name.split("_")[0].lower(): widgets.ToggleButtons(
                options=[(m.name, m) for m in (mode, mode.opposite)],
                value=mode if mode in sandbox.modes else mode.opposite,
                style={"button_width": "auto"},
                layout={"margin": "0 1em 4px 0"},
            )
            for mode in PLAN_MODES
        }
        storage = widgets.Dropdown(
            options=list(formats.FORMATS), value=sandbox.format, description="format", **_sized("13em")
        )
        sides = {
            name: widgets.BoundedIntText(size, min=1, max=2**20, description=name, **_sized("10em"))
            for name, size in sandbox.image_size().items()
        }
        exports = widgets.SelectMultiple(
            options=sandbox.exportable(),
            value=sandbox.exports(),
            rows=4,
            description="exports",
            **_sized("22em"),
        )
        precision = widgets.Dropdown(
            options=sandbox.precisions, value=sandbox.precision, description="precision", **_sized("14em")
        )
        own = [(show_bytes(sandbox.memory_limit), "own")] if sandbox.memory_limit else []
        limit = widgets.SelectionSlider(
            options=[*own, *LIMITS], description="memory limit", continuous_update=False, **_sized("28em")
        )
        picture = widgets.HTML()

        def draw() -> None:
            chosen = [control.value for control in modes.values()]
            size = {name: box.value for name, box in sides.items()}
            plan_within = functools.partial(
                sandbox.plan, chosen, storage.value, exports.value, size, precision.value
            )
            nbytes = sandbox.memory_limit if limit.value == "own" else None
            if isinstance(limit.value, float):
                nbytes = max(int(plan_within(None).total_bytes * limit.value), 1)
            said = "" if nbytes is None else note(f"memory_limit={nbytes}")
            self._plan = plan_within(nbytes)
            picture.value = joined([said, cards.html_for(self._plan)])

        rows = [
            modes,
            {"format": storage, **sides, "exports": exports},
            {"precision": precision, "limit": limit},
        ]
        return self._tab("memory", rows, {"plan": picture}, draw)

    def _layers(self, sandbox: Sandbox) -> Any:
        handles = sandbox.images()
        layer = widgets.Dropdown(options=handles, description="node", **_sized("28em"))
        search = _search_for(layer, [[handle] for handle in handles])
        gradient = widgets.Checkbox(description="its gradient", indent=False, disabled=not sandbox.trains)
        facts = widgets.HTML()
        maps = widgets.Image(format="png", layout={"max_width": "100%", "width": "810px", "display": "none"})

        def draw() -> None:
            handle = f"{layer.value}.grad" if gradient.value else layer.value
            values = (sandbox.gradient if gradient.value else sandbox.value)(layer.value)
            finite = values[np.isfinite(values)].astype(np.float64)
            row = [
                np.isnan(values).sum(),
                np.isinf(values).sum(),
                f"{np.mean(values == 0) if values.size else 0:.0%}",
            ]
            row += [f"{f(finite):.4g}" if finite.size else "" for f in (np.min, np.mean, np.max, np.std)]
            heads = ["NaN", "infinite", "zero", "least", "mean", "most", "deviation"]
            maps.value = figures.png(figures.feature_maps(values))
            maps.layout.display = None
            facts.value = card(
                handle, f"{values.dtype} {'×'.join(map(str, values.shape))}", table(heads, [row], range(7))
            )

        rows = [{"find": search, "layer": layer, "gradient": gradient}]
        return self._tab("layers", rows, {"facts": facts, "maps": maps}, draw)

    def _kernels(self, sandbox: Sandbox) -> Any:
        handles = [step.nodes or (step.name,) for step in sandbox.steps()]
        names = [(f"{number}: {' → '.join(own)}", number) for number, own in enumerate(handles)]
        choice = widgets.Dropdown(options=names, description="step", **_sized("28em"))
        search = _search_for(choice, handles)
        language = widgets.ToggleButtons(options=list(LANGUAGES), value="TIR", style={"button_width": "auto"})
        code = widgets.HTML(layout={"max_width": "100%", "overflow": "hidden"})
        steps = functools.cache(sandbox.timed_steps)

        def draw() -> None:
            step, (attribute, lexer) = steps()[choice.value], LANGUAGES[language.value]
            time = (
                f"; {milliseconds(step.seconds)} ms, {step.gflops:.0f} GFLOP/s"
                if isinstance(step, StepProfile)
                else ""
            )
            code.value = card(
                step.name,
                step.schedule + time,
                cards.step_facts(step),
                listing(getattr(step, attribute), lexer),
            )

        rows = [{"find step": search, "step": choice, "language": language}]
        return self._tab("kernels", rows, {"code": code}, draw)

    def _ipython_display_(self) -> None:
        """The widget, and the plan as an output of its own, which shows once the widget's kernel is gone."""
        if not self.controls:
            display({"text/plain": "A closed dashboard"}, raw=True)
            return
        display(self._repr_mimebundle_() | {"text/plain": "A dashboard", "text/html": ""}, raw=True)
        picture = plan_picture.picture(self._plan) if self._plan else ""
        advice = card("Memory plan", "Run this cell for the dashboard.", picture)
        saved = tag("div", tag("style", HIDE_LOST_WIDGET), advice, class_=f"{SAVED} {self._saved_class}")
        display({"text/html": str(saved)}, raw=True)

    def close(self) -> None:
        """Give back its copy of the session, and all its widgets."""
        if getattr(self, "_sandbox", None) is not None:
            self._sandbox, self.controls, self._draw = None, {}, []
            for part in _parts(self):
                part.unobserve_all()
                part.close()
        super().close()


def _search_for(choice: Any, handles: Sequence[Sequence[str]]) -> Any:
    """A box whose text picks the first option of `choice` that it matches. `handles` has those of each."""
    search = widgets.Text(description="find", continuous_update=False, **_sized("16em"))

    def find(_: object) -> None:
        if found := matches(handles, search.value):
            choice.index = found[0]

    search.observe(find, "value")
    return search


def _sized(width: str) -> dict[str, Any]:
    layout = {"width": width, "max_width": "95%", "margin": "4px 1em 4px 0"}
    return {"layout": layout, "style": {"description_width": "initial"}}


def _parts(widget: Any) -> Iterator[Any]:
    for part in (
        *getattr(widget, "children", ()),
        *(getattr(widget, name, None) for name in ("layout", "style")),
    ):
        if isinstance(part, widgets.Widget):
            yield from _parts(part)
            yield part


def _replace_in_cell(explorer: Explorer) -> None:
    """ipywidgets keeps every widget for good, so a cell that runs again closes the dashboard that it made."""
    shell = get_ipython()
    request = shell.get_parent() if hasattr(shell, "kernel") else {}
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    if cell:
        explorer.request = request["header"]["msg_id"]
        for key in [
            key
            for key, old in _by_cell.items()
            if key.startswith(f"{cell}\0") and old.request != explorer.request
        ]:
            _by_cell.pop(key).close()
        _by_cell[f"{cell}\0{id(explorer)}"] = explorer


@contextlib.contextmanager
def _reporting(status: Any, results: list[Any]) -> Iterator[None]:
    """The results are dimmed until they answer the present controls."""
    for result in results:
        result.add_class(STALE)
    dimming = tag("style", f".{STALE}{{opacity:.3}}")
    status.value = joined([dimming, tag("span", "Working…", style="opacity:.6")])
    token = SILENCED.set(True)
    try:
        yield
        status.value = ""
        for result in results:
            result.remove_class(STALE)
    except Exception as error:  # nothing else would show it
        kind = "" if isinstance(error, TileryError) else f"{type(error).__name__}: "
        style = f"color:{RED};line-height:1.4"
        cause = tag(
            "div", f"{kind}{error}", role="alert", style=style, class_="mathjax_ignore tex2jax_ignore"
        )
        status.value = joined([dimming, cause])
    finally:
        SILENCED.reset(token)
