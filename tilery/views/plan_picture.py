"""The picture of a memory plan: steps across, offsets up, and a rectangle for each buffer."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilery.dsl.display import show_bytes
from tilery.runtime.memory.plan import Buffer, Plan
from tilery.views.charts import Axes
from tilery.views.markup import ARRAY_COLOURS, RED, Markup, elastic_svg, joined, shortened, swatch, tag

MOST_BUFFERS = 2500
"""Beyond these the smallest are left out, as they would not be seen."""
LEAST_WIDTH = 3
"""Pixels. A buffer that lives for one step of a thousand would be a hairline."""
NARROWEST = 440
"""Pixels, on a page of 600."""
NARROW_STYLE = "@media(max-width:700px){.wide{display:none}}"
"""Hides the labels that need the picture's full width."""
_LETTER = 6.3
"""Pixels, in the small type of a buffer's label."""


@dataclass(frozen=True)
class Geometry:
    """What both the SVG and matplotlib draw. Blocks are stacked, and bytes are counted in `unit`s.

    Attributes:
        boxes: Each buffer, with its bottom and its height.
        borders: Where each block that holds several buffers starts, and its name.
        exports: For each, its handle, the step that makes it, and its buffer if the plan holds it.
    """

    unit: int
    unit_name: str
    steps: int
    boxes: list[tuple[Buffer, float, float]]
    borders: list[tuple[float, str]]
    exports: list[tuple[str, int | None, Buffer | None]]

    @staticmethod
    def of(plan: Plan) -> "Geometry":
        power = min(max(plan.total_bytes.bit_length() - 2, 0) // 10, 3)
        unit, sizes = 1024**power, [block.size for block in plan.blocks]
        starts = dict(
            zip((block.name for block in plan.blocks), itertools.accumulate(sizes, initial=0), strict=False)
        )
        largest = sorted((b for b in plan.buffers if b.size), key=lambda buffer: -buffer.size)[:MOST_BUFFERS]
        homes = {handle: buffer for buffer in plan.buffers for handle in buffer.handles}
        makers = {name: number for number, name in enumerate(plan.step_names)}
        shared = [block for block in plan.blocks if block.shared]
        return Geometry(
            unit,
            ("bytes", "KiB", "MiB", "GiB")[power],
            max([len(plan.step_names), 1, *(buffer.last_step + 1 for buffer in plan.buffers)]),
            [(b, (starts[b.workspace] + b.offset) / unit, b.size / unit) for b in largest],
            [(starts[block.name] / unit, block.name) for block in shared if len(shared) > 1],
            [(handle, makers.get(handle), homes.get(handle)) for handle in plan.exports],
        )


def picture(plan: Plan) -> Markup:
    geometry = Geometry.of(plan)
    axes = Axes((0, geometry.steps), (0, max(plan.total_bytes, 1) / geometry.unit * 1.06), left=60)
    parts = [tag("style", NARROW_STYLE), *axes.frame("step", geometry.unit_name), *_buffers(geometry, axes)]
    end = axes.width - axes.right
    for start, name in geometry.borders:
        parts.append(axes.rule(axes.y(start), stroke="currentColor", stroke_width=0.7))
        parts.append(axes.label(shortened(name, 24), end - 3, axes.y(start) - 4, "end", font_size=11))
    bound = axes.y(plan.lower_bound_bytes / geometry.unit)
    parts.append(axes.rule(bound, stroke="currentColor", stroke_dasharray="6 4", stroke_width=1.3))
    parts.append(axes.label(f"lower bound {show_bytes(plan.lower_bound_bytes)}", end, bound - 6, "end"))
    for handle, step, _ in geometry.exports:
        if step is not None:
            centre = {"cx": axes.across(axes.x(step + 0.5)), "cy": axes.y(0)}
            parts.append(tag("circle", tag("title", f"export {handle}"), **centre, r=4, fill=RED))
    legend = [
        swatch(ARRAY_COLOURS[kind], f"{kind.name} {show_bytes(n)}")
        for kind, n in plan.bytes_by_array_type.items()
    ]
    if plan.exports:
        legend.append(swatch(RED, "export"))
    return joined([elastic_svg(axes.width, axes.height, "memory plan", *parts), tag("div", *legend)])


def _buffers(geometry: Geometry, axes: Axes) -> Iterator[Markup]:
    """Neighbours differ in shade, since outlines would be all that shows of a large plan."""
    exported = {buffer for _, _, buffer in geometry.exports}
    upwards = sorted(geometry.boxes, key=lambda box: box[1])
    lighter = {buffer for buffer, _, _ in upwards[1::2]}
    for buffer, bottom, size in geometry.boxes:
        left, top = axes.x(buffer.first_step), axes.y(bottom + size)
        width = max(axes.x(buffer.last_step + 1) - left, LEAST_WIDTH)
        height = max(axes.y(bottom) - top, 1)
        colour = ARRAY_COLOURS[buffer.array_type]
        outline = (RED, 2.5) if buffer in exported else ("rgba(0,0,0,.45)", 0.5 * (min(width, height) > 12))
        yield tag(
            "rect",
            tag("title", buffer.name),
            x=axes.across(left),
            y=top,
            width=axes.across(width),
            height=height,
            fill=_lightened(colour) if buffer in lighter else colour,
            stroke=outline[0],
            stroke_width=outline[1],
            shape_rendering="crispEdges",
        )
        if height >= 14 and width >= _LETTER * min(len(buffer.name), 12) + 6:
            label = shortened(buffer.name, int((width - 4) / _LETTER))
            kind = "wide" if _LETTER * len(label) > width * NARROWEST / axes.width else None
            centre = left + width / 2, top + height / 2 + 4
            yield axes.label(label, *centre, "middle", fill="white", font_size=11, class_=kind)


def _lightened(colour: str) -> str:
    return "#" + bytes(level + (255 - level) // 6 for level in bytes.fromhex(colour[1:])).hex()
