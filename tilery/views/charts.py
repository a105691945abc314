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

    def across(self, pixels: float) -> str:
        """A horizontal length or position, as a share of the picture's width."""
        return f"{100 * pixels / self.width:.2f}%"

    def rule(self, y: float, **style: object) -> Markup:
        """A horizontal line over the plotting area."""
        return tag(
            "line", x1=self.across(self.left), x2=self.across(self.width - self.right), y1=y, y2=y, **style
        )

    def label(self, words: str, x: float, y: float, anchor: str, **style: object) -> Markup:
        return tag("text", words, x=self.across(x), y=y, text_anchor=anchor, **style)

    def frame(
        self, x_label: str, y_label: str, show_y: Callable[[float], str] = "{:.4g}".format
    ) -> Iterator[Markup]:
        base, left = self.height - self.bottom, self.across(self.left)
        for value in ticks(*self.y_range) if self.y_range[0] < self.y_range[1] else self.y_range[:1]:
            yield self.rule(self.y(value), stroke=FAINT, stroke_width=0.5)
            yield self.label(show_y(value), self.left - 6, self.y(value) + 4, "end")
        for value in ticks(*self.x_range, 8, whole=True):
            yield self.label(f"{value:.0f}", self.x(value), base + 16, "middle")
        yield self.rule(base, stroke=FAINT)
        yield tag("line", x1=left, x2=left, y1=self.top, y2=base, stroke=FAINT)
        yield self.label(x_label, (self.left + self.width - self.right) / 2, base + 33, "middle", opacity=0.7)
        yield self.label(y_label, 4, 12, "start", opacity=0.7)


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
