"""Matplotlib figures. None is registered with pyplot, so each goes when it is dropped."""

import io
import math
import textwrap
import warnings

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.dims import ceil_div
from tilery.runtime.inspection.profile import Profile
from tilery.runtime.memory.plan import Plan
from tilery.runtime.tuning.report import TuningReport
from tilery.views.markup import ARRAY_COLOURS, BLUE, GREEN, ORANGE, RED, shortened
from tilery.views.plan_picture import Geometry

MOST_BARS, MOST_MAPS = 25, 32
LABEL_LETTERS, LABEL_LINES = 56, 3
"""Of a bar's label, which lists a step's nodes."""


class _Figure(Figure):
    """It shows in a notebook that has not imported pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=90, layout="constrained")

    def _repr_png_(self) -> bytes:
        return png(self)


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A handle may be in a script that the font lacks. The picture shows that well enough.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(content, format="png")
    return content.getvalue()


def _literal(name: str) -> str:
    """Matplotlib would take what lies between dollars for mathematics."""
    return "".join(c if c.isprintable() else " " for c in name).replace("$", r"\$")


def plan(plan: Plan) -> Figure:
    figure, geometry = _Figure(8, 3.6), Geometry.of(plan)
    axes = figure.subplots()
    exported = {buffer for _, _, buffer in geometry.exports}
    for buffer, bottom, size in geometry.boxes:
        edge = (
            {"edgecolor": RED, "linewidth": 2}
            if buffer in exported
            else {"edgecolor": "0.2", "linewidth": 0.3}
        )
        span = buffer.last_step + 1 - buffer.first_step
        axes.add_artist(
            Rectangle((buffer.first_step, bottom), span, size, facecolor=ARRAY_COLOURS[buffer.array_type])
        ).set(**edge)
    for start, name in geometry.borders:
        axes.axhline(start, color="0.3", linewidth=0.6)
        axes.text(geometry.steps, start, _literal(shortened(name, 36)), ha="right", va="bottom", fontsize=8)
    marks = [
        axes.axhline(
            plan.lower_bound_bytes / geometry.unit, color="black", linestyle="--", label="lower bound"
        )
    ]
    if steps := [step + 0.5 for _, step, _ in geometry.exports if step is not None]:
        marks += axes.plot(steps, [0] * len(steps), "^", color=RED, clip_on=False, label="export")
    top = max(plan.total_bytes, 1) / geometry.unit * 1.06
    axes.set(xlim=(0, geometry.steps), ylim=(0, top), xlabel="step", ylabel=f"offset, {geometry.unit_name}")
    kinds = [Patch(color=ARRAY_COLOURS[kind], label=kind.name) for kind in plan.bytes_by_array_type]
    figure.legend(handles=[*kinds, *marks], loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    return figure


def _wrapped(label: str) -> list[str]:
    lines = textwrap.wrap(
        label, LABEL_LETTERS, max_lines=LABEL_LINES, placeholder=" …", break_on_hyphens=False
    )
    return [_literal(line) for line in lines]


def _bars(names: list[str], series: dict[str, tuple[list[float], str]], title: str) -> Figure:
    labels = [_wrapped(name) for name in names]
    row_inches = max(0.2 * len(series) ** 0.5, 0.05 + 0.14 * max(map(len, labels), default=0))
    figure = _Figure(9, 1.2 + row_inches * len(names))
    axes, thickness = figure.subplots(), 0.8 / len(series)
    for number, (label, (seconds, colour)) in enumerate(series.items()):
        rows = np.arange(len(names)) + (number + 0.5) * thickness - 0.4
        axes.barh(rows, np.array(seconds) * 1e3, thickness, color=colour, label=label)
    axes.set_yticks(range(len(names)), ["\n".join(lines) for lines in labels], fontsize=8)
    axes.set(xlabel="ms", title=title, ylim=(max(len(names), 1) - 0.4, -0.6))
    if len(series) > 1:
        axes.legend(frameon=False, loc="lower right")
    return figure


def profile(profile: Profile) -> Figure:
    steps = sorted(profile.steps, key=lambda step: -step.seconds)[:MOST_BARS]
    title = f"The slowest {len(steps)} of {len(profile.steps)} steps; {profile.seconds * 1e3:.3g} ms in all"
    return _bars([step.caption for step in steps], {"time": ([step.seconds for step in steps], BLUE)}, title)


def report(report: TuningReport) -> Figure:
    kernels = sorted(report.kernels, key=lambda kernel: -kernel.seconds_before)[:MOST_BARS]
    series = {
        "before": ([k.seconds_before for k in kernels], "0.7"),
        "after": ([k.seconds_after for k in kernels], GREEN),
    }
    names = [(kernel.captions or kernel.names)[0] + kernel.multiplicity for kernel in kernels]
    return _bars(names, series, f"{report.gain} on {report.target}")


def roofline(profile: Profile) -> Figure:
    if profile.peaks is None:
        raise UnsupportedError("a roofline needs measured peaks, and a GPU's are not measured")
    figure = _Figure(7, 4)
    axes = figure.subplots()
    compute = profile.peaks.flops_per_second / 1e9
    memory = profile.peaks.bytes_per_second / 1e9
    steps = [step for step in profile.steps if step.flops and step.bytes and step.seconds]
    intensities = [compute / memory, *(step.flops / step.bytes for step in steps)]
    roof = np.array([min(intensities) / 2, compute / memory, max(intensities) * 2])
    axes.loglog(
        roof,
        np.minimum(roof * memory, compute),
        color="0.3",
        label=f"{memory:.0f} GB/s and {compute:.0f} GFLOP/s in float32",
    )
    for label, colour in (("Winograd, counted as direct", ORANGE), ("other steps", BLUE)):
        if chosen := [s for s in steps if s.schedule.startswith("Winograd") == (colour == ORANGE)]:
            areas = [12 + 900 * step.seconds / profile.seconds for step in chosen]
            axes.scatter(
                [s.flops / s.bytes for s in chosen],
                [s.gflops for s in chosen],
                areas,
                colour,
                alpha=0.6,
                label=label,
            )
    axes.set(
        xlabel="operations for each byte", ylabel="GFLOP/s", title="Roofline; a dot's area is its step's time"
    )
    axes.legend(frameon=False, loc="lower right", fontsize=9)
    return figure


def feature_maps(values: np.ndarray) -> Figure:
    """The first image's channels, and a histogram of all that is finite."""
    figure, values = _Figure(9, 3.4), values.astype(np.float64)
    maps, histogram = figure.subplots(1, 2, width_ratios=[2.6, 1])
    finite = values[np.isfinite(values)]
    if finite.size:
        low, high = finite.min(), finite.max()
        spread = max(high - low, abs(high) * 1e-3, 1e-12)
        histogram.hist(finite, 48, range=(low, low + spread), color=BLUE, log=True)
    histogram.set_title("values", fontsize=10)
    first = values[0] if values.ndim > 1 and len(values) else values
    if first.ndim < 2 or not first.size:
        maps.plot(first.ravel(), ".-" if first.size < 100 else "-", color=BLUE, linewidth=0.8)
        maps.set_title("the first of the batch", fontsize=10)
        return figure
    planes = first.reshape(-1, *first.shape[-2:])
    shown, (height, width) = planes[:MOST_MAPS], planes.shape[1:]
    columns = min(len(shown), math.ceil(math.sqrt(2 * len(shown) * height / width)))
    gap, rows = 1 + width // 40, ceil_div(len(shown), columns)
    sheet = np.full((rows * (height + gap) - gap, columns * (width + gap) - gap), np.nan)
    for number, plane in enumerate(shown):
        top, left = number // columns * (height + gap), number % columns * (width + gap)
        sheet[top : top + height, left : left + width] = plane
    limits = np.percentile(sheet[np.isfinite(sheet)], [0.5, 99.5]) if np.isfinite(sheet).any() else (0, 1)
    figure.colorbar(
        maps.imshow(sheet, "magma", vmin=limits[0], vmax=limits[1], interpolation="nearest"), shrink=0.8
    )
    maps.set_title(f"{len(shown)} of {len(planes)} channels", fontsize=10)
    maps.axis("off")
    return figure
