"""Axes, and a curve on them, as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilery.views.markup import BLUE, FAINT, Markup, svg, tag

MOST_POINTS = 400


def ticks(low: float, high: float, count: int = 5, whole: bool = False) -> list[float]:
    """About `count` round numbers in a range."""
    rough = max((high - low) / count, 1 if whole else 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Axes:
    """A plotting area, and the values at its edges."""

    x_range: tuple[float, float]
    y_range: tuple[float, float]
    width: int = 720
    height: int = 300
    left: int = 64
    right: int = 28
    top: int = 22
    bottom: int = 38

    def x(self, value: float) -> float:
        low, high = self.x_range
        return self.left + (value - low) / (high - low or 1) * (self.width - self.left - self.right)

    def y(self, value: float) -> float:
        low, high = self.y_range
        return (
            self.height
            - self.bottom
            - (value - low) / (high - low or 1) * (self.height - self.top - self.bottom)
        )

    def frame(
        self, x_label: str, y_label: str, show_y: Callable[[float], str] = "{:.4g}".format
    ) -> Iterator[Markup]:
        base = self.height - self.bottom
        for value in ticks(*self.y_range) if self.y_range[0] < self.y_range[1] else self.y_range[:1]:
            at = self.y(value)
            yield tag(
                "path", d=f"M{self.left} {at:.1f}H{self.width - self.right}", stroke=FAINT, stroke_width=0.5
            )
            yield tag("text", show_y(value), x=self.left - 6, y=at + 4, text_anchor="end")
        for value in ticks(*self.x_range, 8, whole=True):
            yield tag("text", f"{value:.0f}", x=self.x(value), y=base + 16, text_anchor="middle")
        yield tag(
            "path", d=f"M{self.left} {self.top}V{base}H{self.width - self.right}", stroke=FAINT, fill="none"
        )
        yield tag(
            "text",
            x_label,
            x=(self.left + self.width - self.right) / 2,
            y=base + 33,
            text_anchor="middle",
            opacity=0.7,
        )
        yield tag("text", y_label, x=4, y=12, opacity=0.7)


def curve(
    xs: Sequence[float], ys: Sequence[float], x_label: str, y_label: str, end: float | None = None
) -> Markup:
    """Many points are averaged into few. Values that span decades get a logarithmic axis."""
    points = np.array([xs, ys], np.float64).T
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        return Markup()
    if len(points) > MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, MOST_POINTS)])
    x, y = points.T
    is_log = y.min() > 0 and y.max() > 30 * y.min()
    y = np.log10(y) if is_log else y
    margin = (np.ptp(y) or abs(y[0]) or 1) * 0.08
    axes = Axes((0, max(end or 0, x.max())), (y.min() - margin, y.max() + margin), 560, 190)
    path = " ".join(f"{axes.x(a):.1f},{axes.y(b):.1f}" for a, b in zip(x, y, strict=True))
    frame = axes.frame(x_label, y_label, (lambda v: f"{10**v:.3g}") if is_log else "{:.4g}".format)
    line = tag("polyline", points=path, fill="none", stroke=BLUE, stroke_width=2, stroke_linejoin="round")
    return svg(axes.width, axes.height, f"{y_label} by {x_label}", *frame, line)
