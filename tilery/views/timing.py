"""Where a run's time goes: by step, layer and kind, and a step's place on the roofline."""

import collections
import math
import re
from collections.abc import Callable

from tilery.runtime.inspection.profile import Profile, StepProfile
from tilery.views.charts import Axes
from tilery.views.markup import (
    FAINT,
    ORANGE,
    Markup,
    bar,
    joined,
    milliseconds,
    note,
    shortened,
    svg,
    table,
    tag,
)


def slowest_steps(profile: Profile) -> Markup:
    longest = max((step.seconds for step in profile.steps), default=0) or math.inf
    rows = [
        (
            number,
            shortened(s.name, 60),
            bar(s.seconds / longest),
            milliseconds(s.seconds),
            f"{s.gflops:.0f}",
            f"{s.share_of_peak:.0%} of {s.limit}" if s.peaks else "",
            s.caption,
            s.schedule,
        )
        for number, s in sorted(enumerate(profile.steps), key=lambda item: -item[1].seconds)
    ]
    return table(["", "step", "", "ms", "GFLOP/s", "peak", "nodes", "schedule"], rows, [0, 3, 4])


def layer_of(step: StepProfile) -> str:
    """That of its main node. Gradients and updates count for the layer in their names."""
    return re.split(r"\.(?:grad|weight|bias|gamma|beta|state)\b", step.main_node)[0]


def kind_of(step: StepProfile) -> str:
    return " → ".join(dict.fromkeys(step.filters)) or "copy"


def totals(profile: Profile, head: str, group_of: Callable[[StepProfile], str]) -> Markup:
    groups = collections.defaultdict[str, list[float]](list)
    for step in profile.steps:
        groups[group_of(step)].append(step.seconds)
    whole = profile.seconds or math.inf
    rows = [
        (name, bar(sum(times) / whole), milliseconds(sum(times)), f"{sum(times) / whole:.1%}", len(times))
        for name, times in sorted(groups.items(), key=lambda item: -sum(item[1]))
    ]
    return table([head, "", "ms", "share", "steps"], rows, [2, 3, 4])


def roofline(step: StepProfile) -> Markup:
    """The roof, the step under it, and why it is there. Empty on a GPU, whose peaks are not measured."""
    if step.peaks is None or not step.bytes or not step.seconds:
        return Markup()
    compute, memory = step.peaks.flops_per_second / 1e9, step.peaks.bytes_per_second / 1e9
    intensity, ridge = step.flops / step.bytes, compute / memory
    why = (
        f"It does {intensity:.3g} operations for each byte, and this machine can do {ridge:.3g}, "
        f"so {step.limit} limits it. It reaches {step.share_of_peak:.0%} of that limit."
    )
    why += f" {step.cause[:1].upper()}{step.cause[1:]}."
    if not step.flops:
        return note(why)
    x, y, knee, top = map(math.log10, (intensity, step.gflops, ridge, compute))
    low, high = min(x, knee) - 1, max(x, knee) + 1
    axes = Axes((low, high), (min(y, top + low - knee) - 0.2, max(y, top) + 0.4), 420, 150, 8, 8, 8, 22)
    roof = " ".join(f"{axes.x(a):.1f},{axes.y(min(top, top + a - knee)):.1f}" for a in (low, knee, high))
    parts = (
        tag("polyline", points=roof, fill="none", stroke=FAINT, stroke_width=3),
        tag(
            "text",
            f"{memory:.0f} GB/s, {compute:.0f} GFLOP/s",
            x=axes.x(high),
            y=axes.y(top) - 8,
            text_anchor="end",
        ),
        tag("circle", cx=axes.x(x), cy=axes.y(y), r=5, fill=ORANGE),
        tag("text", "GFLOP/s by operations for each byte, both logarithmic", x=8, y=144, opacity=0.7),
    )
    return joined([svg(axes.width, axes.height, "roofline", *parts), note(why)])
